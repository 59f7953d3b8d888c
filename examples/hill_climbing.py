"""A third party's search strategy: measure the most promising mutations of the best trial so far.

metasched tune matmul:m=256,n=256,k=256 --plugin examples/hill_climbing.py --strategy climb
"""

import numpy as np

from metasched import Candidate, Strategy, hookimpl

DRAWS_PER_PICK = 3


class HillClimbing(Strategy):
    def propose(self, count: int) -> list[Candidate]:
        state = self.state
        best = min(state.trials, key=lambda trial: trial.latency, default=None)
        picks = []
        if best and best.candidate:
            recipes = [state.mutation(best.candidate) for _ in range(DRAWS_PER_PICK * count)]
            mutants = [mutant for mutant in state.draw(recipes) if mutant]
            scores = state.model.predict(state.workload, mutants)
            picks = state.take_new((mutants[n] for n in np.argsort(-scores)), count)
        return picks + state.take_random(count - len(picks))  # At a summit, jump.


@hookimpl
def metasched_strategies() -> dict[str, type[Strategy]]:
    return {"climb": HillClimbing}
