"""Train the CNN of `splice demo`, and draw the digits that the demo shows it.

    pip install torch scikit-learn && python examples/train_digits.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, CC BY 4.0), as scikit-learn ships it: 1,797 images of 8 x 8 pixels from 0 to 16.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from torch import nn

FOLDER = Path(__file__).parents[1] / "core/splice/cli/digits"

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] probabilities, int64[batch] digit) {
    [conv1] c1 = Conv<pads = [1, 1, 1, 1]>(image, conv1_weight, conv1_bias)
    [relu1] r1 = Relu(c1)
    [conv2] c2 = Conv<pads = [1, 1, 1, 1]>(r1, conv2_weight, conv2_bias)
    [relu2] r2 = Relu(c2)
    [pool] pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r2)
    [flatten] features = Flatten(pooled)
    [classifier] logits = Gemm<transB = 1>(features, classifier_weight, classifier_bias)
    [softmax] probabilities = Softmax(logits)
    [argmax] digit = ArgMax<axis = 1, keepdims = 0>(probabilities)
}
"""

# One pen stroke per digit, as (x, y) points on the 32 x 32 grid that the data set's bitmaps were drawn on.
STROKES = [
    [(15, 2), (9, 8), (8, 20), (13, 29), (20, 28), (24, 18), (22, 6), (15, 2)],
    [(11, 12), (18, 2), (17, 29), (16, 3)],
    [(8, 7), (13, 2), (19, 4), (19, 13), (10, 28), (26, 29)],
    [(8, 4), (18, 2), (20, 7), (14, 14), (23, 19), (22, 27), (9, 29)],
    [(17, 2), (6, 20), (24, 19), (23, 10), (17, 30)],
    [(24, 2), (9, 3), (8, 14), (19, 14), (22, 21), (17, 29), (9, 28)],
    [(16, 2), (10, 11), (9, 23), (15, 29), (24, 27), (23, 19), (11, 19)],
    [(9, 3), (23, 3), (20, 15), (11, 16), (25, 15), (19, 16), (12, 30)],
    [(15, 2), (9, 7), (21, 21), (21, 28), (12, 29), (10, 22), (22, 7), (15, 2)],
    [(22, 13), (13, 15), (8, 9), (13, 2), (21, 4), (24, 20), (21, 28), (10, 29)],
]


def draw(stroke: list[tuple[int, int]]) -> NDArray[np.int64]:
    """The stroke as an image of 8 x 8. As in the data set, a pixel counts the inked points of a 4 x 4 block."""
    path = np.concatenate([np.linspace(start, end, 40) for start, end in pairwise(stroke)])
    ys, xs = np.mgrid[:32, :32] + 0.5
    ink = (np.hypot(xs[..., None] - path[:, 0], ys[..., None] - path[:, 1]) < 2.7).any(-1)
    return ink.reshape(8, 4, 8, 4).sum((1, 3))


def train() -> dict[str, nn.Module]:
    torch.manual_seed(0)
    data = load_digits()
    images, labels = torch.tensor(data.images[:, None] / 16, dtype=torch.float32), torch.tensor(data.target)
    held_out, training = torch.randperm(len(images)).tensor_split([360])
    conv1, conv2, classifier = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1), nn.Linear(512, 10)
    model = nn.Sequential(conv1, nn.ReLU(), conv2, nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), classifier)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(30):
        for batch in training[torch.randperm(len(training))].split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    print(f"held-out accuracy: {(model(images[held_out]).argmax(1) == labels[held_out]).float().mean():.1%}")
    return {"conv1": conv1, "conv2": conv2, "classifier": classifier}


def main() -> None:
    model = onnx.parser.parse_model(GRAPH)
    model.doc_string = "Trained on Optical Recognition of Handwritten Digits (E. Alpaydin, C. Kaynak; CC BY 4.0)."
    for layer, module in train().items():
        for name, tensor in module.state_dict().items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(tensor.numpy(), f"{layer}_{name}"))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, FOLDER / "digits.onnx")
    np.savetxt(FOLDER / "drawn.txt", [draw(stroke).ravel() for stroke in STROKES], "%d")


if __name__ == "__main__":
    main()
