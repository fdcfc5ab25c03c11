"""SparseGPT as its paper states it, one column at a time. Tests and a benchmark compare with it."""

import torch


def plain_sparsegpt(weight, hessian, sparsity=0.5, n_of_m=None, damping=0.01, block=128):
    weight, hessian = weight.clone(), hessian.clone()
    dead = hessian.diagonal() == 0
    hessian.diagonal()[dead], weight[:, dead] = 1, 0
    hessian.diagonal().add_(damping * hessian.diagonal().mean())
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    upper = torch.linalg.cholesky(inverse, upper=True)
    for start in range(0, weight.shape[1], block):
        own = slice(start, start + block)
        slab, corner = weight[:, own].clone(memory_format=torch.contiguous_format), upper[own, own]
        errors, marked = torch.zeros_like(slab), torch.zeros_like(slab, dtype=torch.bool)
        if n_of_m is None:
            costs = (slab / corner.diagonal()).square().flatten()
            marked.view(-1)[costs.argsort()[: round(sparsity * len(costs))]] = True
        for j in range(slab.shape[1]):
            if n_of_m is not None and j % n_of_m[1] == 0:
                group = slice(j, j + n_of_m[1])
                costs = (slab[:, group] / corner.diagonal()[group]).square()
                marked.scatter_(1, j + costs.argsort(1)[:, : n_of_m[1] - n_of_m[0]], True)
            errors[:, j] = slab[:, j] * marked[:, j] / corner[j, j]
            slab[:, j:] -= torch.outer(errors[:, j], corner[j, j:])
        weight[:, own] = slab.masked_fill(marked, 0)
        weight[:, own.stop :] -= errors @ upper[own, own.stop :]
    return weight
