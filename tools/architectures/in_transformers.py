"""Loads a quantized folder in transformers, and compares it with the model that it was made from."""
import torch

import tiny

# Rounding to four bits changes a weight by about 0.12 of its norm. A lost scale or a random weight gives 1 or more.
MAX_WEIGHT_ERROR = 0.3


def distance(rows, wanted):
    """Of the median row, since rounding can send a few tokens to other experts."""
    rows, wanted = rows.double(), wanted.double()
    return float(((rows - wanted).norm(dim=1) / wanted.norm(dim=1)).median())


class Original:
    """An unquantized folder."""

    def __init__(self, model_class, folder):
        self.model_class = model_class
        model, self.usual_reports = self.load(folder, torch.bfloat16)
        self.weights = {name: tensor.float() for name, tensor in model.state_dict().items() if tensor.ndim >= 2}
        try:
            self.outputs = tiny.run(model)
            assert self.outputs.isfinite().all() and self.outputs.any()
        except Exception:
            self.outputs = None

    def load(self, folder, dtype):
        model, report = self.model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
        return model.eval(), {f"{kind} {key}" for kind, keys in report.items() for key in keys}

    def load_whole(self, folder, dtype):
        model, reports = self.load(folder, dtype)
        assert reports <= self.usual_reports, min(reports - self.usual_reports)
        return model

    def check_weights(self, model):
        for name, tensor in model.state_dict().items():
            wanted = self.weights.get(name)
            if wanted is not None and f"missing_keys {name}" not in self.usual_reports:
                assert (tensor.float() - wanted).norm() <= MAX_WEIGHT_ERROR * wanted.norm(), f"{name} is not its weight"

    def check(self, quantized, decoded, rounds_activations):
        """Raises unless `quantized` loads, has this model's weights, and computes what `decoded` does."""
        model = self.load_whole(quantized, torch.bfloat16)
        if self.outputs is None:
            model.hf_quantizer.compressor.decompress_model(model=model)
            return self.check_weights(model)
        outputs = tiny.run(model)
        self.check_weights(model)
        plain = self.load_whole(decoded, torch.bfloat16)
        self.check_weights(plain)
        wanted = tiny.run(plain)
        # Rounding the activations costs about as much as rounding the weights did.
        noise = distance(wanted, self.outputs) if rounds_activations else 0
        error = distance(outputs, wanted)
        assert error <= min(0.8, max(0.25, 2 * noise)), f"its outputs are off by {error:.3g}"
