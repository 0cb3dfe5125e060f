"""Federated averaging: three sites fine-tune the demo's model on inverted digits that never leave them.

pip install torch scikit-learn && python examples/federated.py
"""

from importlib import resources

import numpy as np
from sklearn.datasets import load_digits

from splice.training import TrainingSession

MODEL = (resources.files("splice.cli") / "digits/digits.onnx").read_bytes()


def main() -> None:
    data = load_digits()
    images, labels = (1 - data.images[:, None] / 16).astype(np.float32), data.target
    held_out, *shares = np.array_split(np.random.default_rng(0).permutation(len(images)), 4)
    server, *sites = (TrainingSession(MODEL, optimizer="adam", learning_rate=5e-3) for _ in range(4))
    server.eval()
    for number in range(1, 9):
        for site, rows in zip(sites, shares, strict=True):
            site.update_weights(server.get_weights())
            for batch in np.array_split(rows, 28):
                site.step({"image": images[batch]}, labels[batch])
        results = [site.get_weights() for site in sites]
        server.update_weights({name: np.mean([each[name] for each in results], axis=0) for name in results[0]})
        (digits,) = server.run(["digit"], {"image": images[held_out]})
        print(f"round {number}: {(digits == labels[held_out]).mean():.1%}")


if __name__ == "__main__":
    main()
