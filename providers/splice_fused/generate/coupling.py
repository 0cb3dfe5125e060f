"""An SVM's class probabilities, by the second method of Wu, Lin and Weng, iterated as in libsvm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from splice_fused.generate.code import Code, KernelRoutine, share
from splice_fused.generate.typed import Pointer, Val, literal

_MIN_ROUNDS = 100
_TOLERANCE = 0.005


class CouplingArguments(NamedTuple):
    """Dense rows with a number for each pair of classes, in the order (0, 1), (0, 2) and so on; and for each class."""

    wins: Pointer
    output: Pointer
    rows: Val
    classes: Val
    blocks: Val


@dataclass(frozen=True)
class Coupling(KernelRoutine):
    """Minimises p Q p over probabilities p, one at a time. Scratch holds Q, p and Q p, in float64."""

    def emit(self, k: Code) -> None:
        a = k.arguments(CouplingArguments)
        n, zero, one = a.classes, literal(k.builder, 0, "float64"), literal(k.builder, 1, "float64")
        q = k.scratch.view("float64")
        p, qp = q + n * n, q + n * n + n

        def dot(left: Pointer, right: Pointer) -> Val:
            total = k.var(zero)
            with k.loop(0, n) as i:
                total.add(left[i] * right[i])
            return total.get

        with k.loop(*share(a.rows, a.blocks, k.task)) as row:
            pair = k.var(row * (n * (n - 1) >> 1))
            with k.loop(0, n) as i:
                q[i * n + i], p[i] = zero, one / n.cast("float64")
            with k.loop(0, n) as i, k.loop(i + 1, n) as j:
                win = a.wins[pair.get].cast("float64").at_least(1e-7).at_most(1 - 1e-7)
                q[i * n + j] = q[j * n + i] = -win * (1 - win)
                q[i * n + i] += (1 - win) * (1 - win)
                q[j * n + j] += win * win
                pair.add(1)
            rounds, pqp = k.var(0), k.var(zero)

            def unsettled() -> Val:
                with k.loop(0, n) as i:
                    qp[i] = dot(q + i * n, p)
                pqp.set(dot(p, qp))
                error = k.var(zero)
                with k.loop(0, n) as i:
                    error.set(error.get.at_least((qp[i] - pqp.get).call("fabs")))
                return (error.get >= _TOLERANCE / n.cast("float64")) & (rounds.get < n.at_least(_MIN_ROUNDS))

            with k.while_(unsettled):
                with k.loop(0, n) as i:
                    step = (pqp.get - qp[i]) / q[i * n + i]
                    p[i] += step
                    pqp.set((pqp.get + step * (step * q[i * n + i] + qp[i] * 2)) / ((step + 1) * (step + 1)))
                    with k.loop(0, n) as j:
                        qp[j] = (qp[j] + step * q[i * n + j]) / (step + 1)
                        p[j] /= step + 1
                rounds.add(1)
            with k.loop(0, n) as i:
                a.output[row * n + i] = p[i].cast("float32")
