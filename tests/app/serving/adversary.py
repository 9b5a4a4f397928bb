"""Stands in for the other tenants, and tries everything that they could make happen."""


class Adversary:
    def __init__(self):
        self._script, self._turn = [], 0

    def choose(self, options):
        if self._turn == len(self._script):
            self._script.append(list(options))
        self._turn += 1
        return self._script[self._turn - 1][0]

    def plays(self):
        """Yields once for each way in which the choices of the loop's body can go."""
        while True:
            self._turn = 0
            yield
            while self._script and len(self._script[-1]) == 1:
                self._script.pop()
            if not self._script:
                return
            del self._script[-1][0]


def most_per_allowed(costs):
    """The transcripts that cost B bits or less, over 2 ** B, at the worst B. The claim is <= 1."""
    return max(count / 2**bits for count, bits in enumerate(sorted(costs), 1))


def kraft_sum(costs):
    return sum(2**-bits for bits in costs)
