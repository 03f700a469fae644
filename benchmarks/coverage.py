"""How often a 95% interval holds the true value, by the number of test documents."""

import numpy as np
import torch

from cdtrack_runner.engine.evaluation import intervals

STUDIES = 1000
PASSAGES = 4
SHARE_LOST = 0.25


def sample(random: np.random.Generator, documents: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """A KL is the product of a document's level and an example's, each log-normal with a mean of 1."""

    def level(spread: float, count: int) -> np.ndarray:
        return random.lognormal(-(spread**2) / 2, spread, count)

    document = np.repeat(np.arange(documents), PASSAGES)
    kl_mean = level(0.5, documents)[document] * level(1, len(document))
    kl = SHARE_LOST * kl_mean * level(0.5, len(document))
    kls = {"kl": kl, "kl_mean": kl_mean, "kl_centred": kl, "kl_shuffled": kl_mean}
    return {name: torch.tensor(values) for name, values in kls.items()}, torch.tensor(document)


def main() -> None:
    # To show what the limit guards against.
    intervals.FEWEST_DOCUMENTS = 2
    print("documents   kl  kl_recovered")
    for documents in (2, 5, 10, 30, 100, 300):
        random = np.random.default_rng(documents)
        found = [intervals.intervals(*sample(random, documents), seed) for seed in range(STUDIES)]
        kl, recovered = (
            np.mean([one[f"{name}_low"] < truth < one[f"{name}_high"] for one in found])
            for name, truth in (("kl", SHARE_LOST), ("kl_recovered", 1 - SHARE_LOST))
        )
        print(f"{documents:9} {kl:4.0%} {recovered:13.0%}")


if __name__ == "__main__":
    main()
