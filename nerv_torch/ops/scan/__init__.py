"""Turns one step of a recurrent cell, written in PyTorch, into stages of the compiled time loops.

| module | what it does |
|---|---|
| `tracer.py` | takes each call to the compiled loops or the stepped one, and remembers the traces |
| `snapshot.py`, `observe.py` | find the Python values that a cell depends on, and whether a call has side effects |
| `graph.py` | traces the step, and splits it into the loop and what can run before it |
| `rewrites.py` | replaces some of torch's functions by plain formulas while it traces |
| `formulas.py` | traces the loop's backward pass, and writes both passes as scalar formulas of one unit |
| `stages.py` | chooses what to save, shares the formulas out to stages, and writes their C++ |
| `loop.py` | runs the result under autograd |
| `dynamo.py` | does the same under `torch.compile` |
| `stepped.py` | calls the cell once for each step, where any of the above refuses it |
"""
