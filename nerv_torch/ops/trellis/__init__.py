"""Losses and best paths that are a recursion over a trellis: CTC, the CRF and the transducer."""
