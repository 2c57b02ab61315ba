"""Writes text with a recurrent language model that `nerv-torch train` has made, as from lstm.toml.

python examples/lm/generate.py exp/lm [--prompt "the first"] [--lines 5] [--temperature 0.8 | --beam 10]
"""

import argparse
import math

import torch
from torch import Tensor

import nerv_torch as nt
from nerv_torch.data.text import END, UNKNOWN
from nerv_torch.model import Model


def generate(
    model: Model, prompt: str = "", lines: int = 5, max_words: int = 40, temperature: float = 1.0, beam: int = 0
) -> list[str]:
    """Lines that begin with `prompt`: drawn at random or, given a `beam`, the most probable."""
    assert model.vocabulary
    ids, rows = {word: id for id, word in enumerate(model.vocabulary)}, beam or lines
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = nt.Network(model.build(), model.params, batch_size=rows, device=device, predict=True)
    own = [tensor for name, tensor in net.forward_state().items() if name.startswith("state/")]

    def step(words: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The search reorders the paths, so the network's recurrent state passes through it."""
        for tensor, given in zip(own, state, strict=True):
            tensor.copy_(given)
        logits = net.propagate([words])[0]
        logits[:, ids[UNKNOWN]] = -math.inf
        return logits.log_softmax(1), own

    *before, last = (ids.get(word, ids[UNKNOWN]) for word in [END, *prompt.split()])
    for word in before:
        net.propagate([torch.full((rows,), word)])
    first = [tensor[:1] for tensor in own]
    how = {"length_penalty": 1.0} if beam else {"sample": True, "temperature": temperature}
    (found,) = nt.decode.beam_search(
        step, first, bos=last, eos=ids[END], beam=rows, max_length=max_words, results=lines, **how
    )
    return [" ".join([*prompt.split(), *(model.vocabulary[id] for id in path if id != ids[END])]) for path, _ in found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompt", default="")
    parser.add_argument("--lines", type=int, default=5)
    parser.add_argument("--max-words", type=int, default=40)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--beam", type=int, default=0, help="search for the most probable lines, in place of drawing")
    options = vars(parser.parse_args())
    if not (model := Model.load(options.pop("model"))).is_language_model:
        parser.error("that is not a language model")
    print(*generate(model, **options), sep="\n")


if __name__ == "__main__":
    main()
