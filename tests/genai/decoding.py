"""A prompt and some steps through one of the builder's models, on any runtime with onnxruntime's interface."""

import json

import numpy as np
import onnx

import splice
from genai.models import VOCABULARY

BATCH, PROMPT, STEPS = 2, 9, 20
ROLLING_LENGTH = 8  # A little more than the windows, so that keys are dropped several at a time.


class Decoder:
    def __init__(self, path):
        graph = onnx.load(path, load_external_data=False).graph
        self._inputs = {info.name: info.type.tensor_type for info in graph.input}
        self._outputs = [info.name for info in graph.output]
        self._presents = {name: "present." + name.partition(".")[2] for name in self._inputs if name.startswith("past")}
        self._head_size = json.loads(path.with_name("genai_config.json").read_text())["model"]["decoder"]["head_size"]

    def logits(self, session, bound=False):
        """The first output of each run. The tokens are fixed beforehand, so that a near tie cannot part two runtimes.

        bound: each state has its full length from the start, and is bound as both input and output.
        """
        state = {name: self._zeros(name, PROMPT + STEPS if bound else 0) for name in self._presents}
        if bound:
            state = {name: splice.OrtValue.ortvalue_from_numpy(x) for name, x in state.items()}
        found = []
        for start, end in [(0, PROMPT), *((i, i + 1) for i in range(PROMPT, PROMPT + STEPS))]:
            feeds = self._tokens(start, end)
            if bound:
                found.append(self._run_bound(session, feeds, state))
            else:
                results = dict(zip(self._outputs, session.run(None, feeds | state), strict=True))
                state = {name: results[present] for name, present in self._presents.items()}
                found.append(results[self._outputs[0]])
        return found

    def _run_bound(self, session, feeds, state):
        binding = session.io_binding()
        binding.bind_output(self._outputs[0])
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name, value in state.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(self._presents[name], value)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    def _zeros(self, name, length):
        named = {"batch_size": BATCH, "past_sequence_length": length, "past_sliding_length": ROLLING_LENGTH}
        kind = self._inputs[name]
        shape = [size.dim_value or named.get(size.dim_param, self._head_size) for size in kind.shape.dim]
        return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))

    def _tokens(self, start, end):
        rng, feeds = np.random.default_rng(start), {"attention_mask": np.ones((BATCH, end), np.int64)}
        if "input_ids" in self._inputs:
            feeds["input_ids"] = rng.integers(VOCABULARY, size=(BATCH, end - start))
        else:
            width = self._inputs["inputs_embeds"].shape.dim[2].dim_value
            feeds["inputs_embeds"] = rng.standard_normal((BATCH, end - start, width), np.float32)
        if "position_ids" in self._inputs:
            positions = np.tile(np.arange(start, end), (BATCH, 1))
            multimodal = len(self._inputs["position_ids"].shape.dim) == 3
            feeds["position_ids"] = np.stack([positions, positions // 2, positions // 3]) if multimodal else positions
        return feeds
