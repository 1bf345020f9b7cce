"""What the soak has seen, and whether it passes."""

import contextlib
import statistics
from collections import Counter, defaultdict

import numpy as np
import psutil

from support import models

GROWTH_SHARE, GROWTH_BYTES = 0.05, 10 << 20  # a process may grow by the larger of these


class Answers:
    """PEFT is asked afterwards, so that it takes no time from the servers."""

    def __init__(self):
        self.count = 0
        # By adapter's folder, then by prompt and tokens: the lowest and highest log-probabilities.
        self._seen = defaultdict(dict)

    def __contains__(self, folder):
        return folder in self._seen

    def add(self, folder, prompt, tokens, logprobs):
        self.count += 1
        seen, key = self._seen[folder], (prompt, tuple(tokens))
        low, high = seen.get(key, (logprobs, logprobs))
        seen[key] = np.minimum(low, logprobs), np.maximum(high, logprobs)

    def distances(self, base):
        for folder, seen in self._seen.items():
            oracle = models.oracle(base, folder)
            for (prompt, tokens), ends in seen.items():
                yield models.distance(oracle, list(prompt), list(tokens), np.stack(ends))


class Memory:
    def __init__(self, servers):
        self._servers = {name: psutil.Process(s.popen.pid) for name, s in servers.items()}
        self.samples = defaultdict(list)

    def sample(self):
        """Of workers of one kind, which start as they are needed, the largest."""
        sizes = Counter()
        for name, server in self._servers.items():
            sizes[name] = server.memory_info().rss
            for child in server.children(recursive=True):
                with contextlib.suppress(psutil.Error, ValueError):
                    words = child.cmdline()
                    kind = f"{name}: {words[words.index('-m') + 1].partition('.')[2]}"
                    sizes[kind] = max(sizes[kind], child.memory_info().rss)
        for name, size in sizes.items():
            self.samples[name].append(size)

    def rows(self):
        """The first quarter is for caches to fill. The second is compared with the last."""
        for name, sizes in sorted(self.samples.items()):
            quarter = max(1, len(sizes) // 4)
            early = statistics.median(sizes[quarter : 2 * quarter] or sizes)
            late = statistics.median(sizes[-quarter:])
            is_flat = late - early <= max(GROWTH_SHARE * early, GROWTH_BYTES)
            yield f"Memory of {name}", f"{early / 1e6:.0f} MB, then {late / 1e6:.0f}", is_flat


def report(rows):
    """Prints (what, value, whether it passes, or None), and says whether all do."""
    for what, value, passes in rows:
        verdict = {None: "", True: "ok", False: "MISS"}[passes]
        print(f"{what:<44}{value!s:<32}{verdict}".rstrip())
    return all(passes is not False for *_, passes in rows)
