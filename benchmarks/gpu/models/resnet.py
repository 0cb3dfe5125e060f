"""ResNet with bottleneck blocks, which stride in their 3x3 convolution."""

from collections.abc import Sequence

from torch import Tensor, nn

EXPANSION = 4


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * EXPANSION
        self.reduce = _convolution(inputs, width, 1)
        self.spatial = _convolution(width, width, 3, stride)
        self.expand = _convolution(width, outputs, 1)
        self.shortcut = nn.Identity() if inputs == outputs else _convolution(inputs, outputs, 1, stride)
        nn.init.constant_(self.expand[1].weight, 0.25)  # Or each block would double the variance.

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        y += self.shortcut(x)
        return y.relu_()


class ResNet(nn.Module):
    def __init__(self, depths: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        layers = [_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                layers.append(Bottleneck(channels, width << stage, stride=2 if stage and not block else 1))
                channels = (width << stage) * EXPANSION
        self.features = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))
        self.classifier = nn.Linear(channels, classes)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.classifier(self.features(pixel_values).flatten(1))
