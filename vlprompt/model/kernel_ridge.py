"""
Kernel ridge regression through landmarks (Nyström's form), with exact leave-one-out.

N training images, M landmarks, C columns of targets. Time is N M^2 and memory N M. Where every image is a landmark,
it is the full regression.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

JITTER = 1e-5  # keeps the landmarks' kernel positive definite when some of them are copies
ROWS_AT_ONCE = 1024


class Ridge:
    """
    A factorisation that serves any targets. All of it is float64.

    landmarks: their kernel [M, M], with ones on its diagonal.
    rows: the kernel [N, M] of the training images with the landmarks, in consecutive parts.
    groups: [N] integers. Images with the same one are left out together.
    """

    def __init__(self, landmarks: Tensor, rows: Iterable[Tensor], ridge: float, groups: Tensor) -> None:
        self.ridge, self.groups = ridge, groups
        self.root = torch.linalg.cholesky(_plus_identity(landmarks.to(torch.float64, copy=True), JITTER))
        self.basis = self.root.new_empty(len(groups), len(landmarks))
        start = 0
        for part in rows:
            self.basis[start : start + len(part)] = _whitened(part.double(), self.root)
            start += len(part)
        self.gram_root = torch.linalg.cholesky(_plus_identity(self.basis.T @ self.basis, ridge))
        self.unexplained = 1 - torch.linalg.vector_norm(self.basis, dim=1) ** 2  # prior variance off the landmarks
        for part in self.basis.split(ROWS_AT_ONCE):
            part.copy_(_whitened(part, self.gram_root))  # the hat matrix is now basis @ basis.T
        self.leverage = torch.linalg.vector_norm(self.basis, dim=1) ** 2

    def residuals(self, targets: Tensor) -> Tensor:
        """[N, C]: the targets less their fitted values."""
        return targets - self.basis @ (self.basis.T @ targets)

    def coefficients(self, targets: Tensor) -> Tensor:
        """[M, C]: an image's prediction is its kernel with the landmarks, times these."""
        weights = torch.linalg.solve_triangular(self.gram_root.T, self.basis.T @ targets, upper=True)
        return torch.linalg.solve_triangular(self.root.T, weights, upper=True)

    def left_out_residuals(self, residuals: Tensor) -> Tensor:
        """[N, C]: each image's residual under a regression fitted without its group, from `residuals`."""
        left_out = residuals / (1 - self.leverage[:, None])
        for members, complement in self._shared_groups():
            left_out[members] = torch.linalg.solve(complement, residuals[members])
        return left_out

    def left_out_variances(self) -> Tensor:
        """[N]: the posterior variance at each image, given the images outside its group."""
        inflation = 1 / (1 - self.leverage)
        for members, complement in self._shared_groups():
            inflation[members] = torch.linalg.inv(complement).diagonal()
        return self.unexplained + self.ridge * (inflation - 1)

    def variance_factor(self) -> Tensor:
        """W [M, M]: the posterior variance at an image whose kernel with the landmarks is k is 1 - |k W|^2."""
        explained = _plus_identity(torch.cholesky_inverse(self.gram_root).mul_(-self.ridge), 1 + 1e-9)
        explained = torch.linalg.cholesky(explained)
        return torch.linalg.solve_triangular(self.root.T, explained, upper=True)

    def _shared_groups(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each group of several images, their indices and their block of the identity less the hat matrix."""
        sizes = self.groups.unique(return_counts=True)[1]
        for members in self.groups.argsort(stable=True).split(sizes.tolist()):
            if len(members) > 1:
                yield members, _plus_identity(-self.basis[members] @ self.basis[members].T, 1)


def _whitened(rows: Tensor, root: Tensor) -> Tensor:
    """rows @ inverse(root.T), for a lower triangular `root`."""
    return torch.linalg.solve_triangular(root.T, rows, upper=True, left=False)


def _plus_identity(matrix: Tensor, amount: float) -> Tensor:
    """In place, since the matrices are large."""
    matrix.diagonal().add_(amount)
    return matrix
