"""The trellis losses in plain PyTorch, and as sums over every path."""

import itertools

import torch
import torch.nn.functional as F


def ctc_loss(logits, targets, input_lengths, target_lengths, **options):
    """Torch's, on the CPU in float64. Gradients reach `logits`."""
    lengths = [torch.as_tensor(each).cpu() for each in (input_lengths, target_lengths)]
    return F.ctc_loss(logits.cpu().double().log_softmax(-1), targets.cpu(), *lengths, **options)


def collapsed(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def ctc_path_scores(logits, target, blank=0):
    """The log-probability of every path through `logits [T, V]` that spells `target`."""
    steps, classes = logits.shape
    paths = [path for path in itertools.product(range(classes), repeat=steps) if collapsed(path, blank) == target]
    return logits.log_softmax(1)[torch.arange(steps), torch.tensor(paths).long().view(len(paths), steps)].sum(1)


def ctc_best_score(logits, target, blank=0):
    states = F.pad(torch.stack([target, torch.full_like(target, blank)], 1).flatten(), (1, 0), value=blank)
    no_skip = torch.where(states == F.pad(states, (2, 0), value=blank)[:-2], -torch.inf, 0)
    best = F.pad(logits.new_zeros(1, dtype=torch.float64), (2, len(states) - 1), value=-torch.inf)
    for frame in logits.double().log_softmax(1):
        best[2:] = best[2:].maximum(best[1:-1]).maximum(best[:-2] + no_skip) + frame[states]
    return best[-2:].max()


def crf_score(emissions, tags, transitions):
    """Of tags `[..., T]` for one sequence."""
    emitted = emissions[torch.arange(len(emissions)), tags].sum(-1)
    moved = transitions[2 + tags[..., :-1], tags[..., 1:]].sum(-1)
    return transitions[0, tags[..., 0]] + emitted + moved + transitions[1, tags[..., -1]]


def crf_total(emissions, transitions, join=torch.logsumexp):
    alpha = transitions[0] + emissions[0]
    for frame in emissions[1:]:
        alpha = join(alpha[:, None] + transitions[2:], 0) + frame
    return join(alpha + transitions[1], 0)


def crf_loss(emissions, tags, transitions, offsets):
    emissions, transitions, sizes = emissions.cpu().double(), transitions.cpu().double(), offsets.diff().tolist()
    return torch.stack(
        [
            crf_total(x, transitions) - crf_score(x, y, transitions) if len(x) else x.sum()
            for x, y in zip(emissions.split(sizes), tags.cpu().split(sizes), strict=True)
        ]
    )


def transducer_loss(logits, targets, logit_lengths, target_lengths, blank=-1):
    """One loss for each utterance. Along the frames of one label, the recursion is a cumulative sum."""
    losses = []
    for x, target, steps, labels in zip(logits, targets, logit_lengths.tolist(), target_lengths.tolist(), strict=True):
        scores = x[:steps, : labels + 1].double().log_softmax(-1)
        waited = F.pad(scores[..., blank].cumsum(0), (0, 0, 1, 0))
        alpha = waited[:-1, 0]
        for u, label in enumerate(target[:labels].tolist()):
            alpha = (alpha + scores[:, u, label] - waited[:-1, u + 1]).logcumsumexp(0) + waited[:-1, u + 1]
        losses.append(-alpha[-1] - scores[-1, -1, blank])
    return torch.stack(losses)


def transducer_path_scores(logits, target, blank=-1):
    """The log-probability of every path through `logits [T, U + 1, V]`."""
    scores, moves, paths = logits.log_softmax(-1), len(logits) - 1 + len(target), []
    for emits in itertools.combinations(range(moves), len(target)):
        u, total = 0, scores[-1, -1, blank]
        for move in range(moves):
            total = total + scores[move - u, u, target[u] if move in emits else blank]
            u += move in emits
        paths.append(total)
    return torch.stack(paths)
