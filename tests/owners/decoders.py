"""decoders.py FOLDER FUNCTION...: writes random quantized weights with each format's own library, and beside each what that decodes."""
import json
import os
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file

FOLDER = sys.argv[1]
torch.manual_seed(0)
np.random.seed(0)


def expect(name, values):
    save_file({key: value.float().contiguous() for key, value in values.items()}, f"{FOLDER}/{name}.expected")


def case(name, tensors, config, values, key="l.weight"):
    os.makedirs(f"{FOLDER}/{name}")
    save_file({f"l.{leaf}": tensor.contiguous() for leaf, tensor in tensors.items()}, f"{FOLDER}/{name}/model.safetensors")
    with open(f"{FOLDER}/{name}/config.json", "w") as file:
        json.dump(config, file)
    expect(name, {key: values})


def words(*shape):
    return torch.randint(-2**31, 2**31, shape, dtype=torch.int32)


def ggml():
    import gguf

    writer, values = gguf.GGUFWriter(f"{FOLDER}/gguf", "llama"), {}
    for name in "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split():
        kind = gguf.GGMLQuantizationType[name]
        blocks = np.random.randint(256, size=(300, 5 * gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        with np.errstate(all="ignore"):
            values[name] = torch.from_numpy(gguf.dequantize(blocks, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    expect("gguf", values)


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from llmcompressor import model_free_ptq

    os.makedirs(f"{FOLDER}/.base")
    save_file({"l.weight": torch.randn(384, 640) + 0.3}, f"{FOLDER}/.base/model.safetensors")
    with open(f"{FOLDER}/.base/config.json", "w") as file:
        file.write("{}")
    for preset in "FP8_DYNAMIC FP8_BLOCK W8A8 W8A16 W4A16 W4A16_ASYM NVFP4A16 MXFP4A16 MXFP8A16".split():
        target = f"{FOLDER}/ct-{preset}"
        model_free_ptq(f"{FOLDER}/.base", target, scheme=preset, device="cpu")
        with open(f"{target}/config.json") as file:
            config = QuantizationConfig.model_validate(json.load(file)["quantization_config"])
        state = {key[2:]: value for key, value in load_file(f"{target}/model.safetensors").items()}
        values = BaseCompressor.get_value_from_registry(config.format).decompress(state, *config.config_groups.values())["weight"]
        expect(f"ct-{preset}", {"l.weight": values})


def packed_integers():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    for bits in range(1, 9):
        # The second shape fills no whole words along either axis.
        for symmetric, shape, group in [(bits % 2 == 0, (128, 256), 64), (bits % 2 == 1, (38, 90), None)]:
            weights = QuantizationArgs(num_bits=bits, symmetric=symmetric, strategy="group" if group else "channel", group_size=group)
            scheme, grid = QuantizationScheme(targets=["Linear"], weights=weights), (shape[0], shape[1] // (group or shape[1]))
            state = {"weight": torch.randn(shape), "weight_scale": (torch.rand(grid) + 1) / 2**bits}
            if not symmetric:
                state["weight_zero_point"] = torch.randint(-2 ** (bits - 1), 2 ** (bits - 1), grid, dtype=torch.int8)
            stored = compressor.compress(state, scheme)
            config = {"quant_method": "compressed-tensors", "config_groups": {"a": scheme.model_dump(mode="json")}}
            case(f"packed-{bits}-{shape[0]}", stored, {"quantization_config": config}, compressor.decompress(stored, scheme)["weight"])


def bitsandbytes():
    import bitsandbytes.functional as bnb

    config = {"quantization_config": {"quant_method": "bitsandbytes"}}
    for kind, nested, storage, block, shape in [
        ("nf4", False, torch.uint8, 64, (256, 512)),
        ("fp4", True, torch.uint8, 64, (512, 512)),
        ("nf4", True, torch.bfloat16, 128, (512, 512)),
        ("fp4", False, torch.float32, 64, (256, 512)),
        ("nf4", True, torch.uint8, 64, (333, 77)),
    ]:
        codes, state = bnb.quantize_4bit(torch.randn(shape), blocksize=block, compress_statistics=nested, quant_type=kind, quant_storage=storage)
        tensors = {"weight": codes, **{f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}}
        case(f"bnb-{kind}-{nested}-{str(storage)[6:]}-{shape[0]}", tensors, config, bnb.dequantize_4bit(codes, state))
    codes, maxima, _ = bnb.int8_vectorwise_quant(torch.randn(256, 300).half())
    case("bnb-int8", {"weight": codes, "SCB": maxima}, config, bnb.int8_vectorwise_dequant(codes, maxima))


def gptq_and_awq():
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    for bits in (2, 3, 4, 8):
        for kind, module in (("gptq", qlinear_torch_zp), ("gptq_v2", qlinear_torch)):
            for is_shuffled in (False, True):
                layer = module.QuantLinear(bits, 64, 512, 320, False)
                layer.qweight, layer.scales = words(*layer.qweight.shape), torch.rand(layer.scales.shape).half().float()
                # A stored zero point of all ones would overflow in the first version.
                layer.qzeros = words(*layer.qzeros.shape) & (0x33333333 if bits == 3 else 0x55555555)
                layer.g_idx = ((torch.randperm(512) if is_shuffled else torch.arange(512)) // 64).int()
                tensors = {"qweight": layer.qweight, "qzeros": layer.qzeros, "scales": layer.scales.half(), "g_idx": layer.g_idx}
                config = {"quant_method": "gptq", "bits": bits, "group_size": 64, "desc_act": is_shuffled, "checkpoint_format": kind}
                case(f"{kind}-{bits}-{is_shuffled}", tensors, {"quantization_config": config}, layer(torch.eye(512)).T)
    tensors = {"qweight": words(512, 40), "qzeros": words(4, 40), "scales": torch.rand(4, 320).half()}
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    values = dequantize_gemm(tensors["qweight"], tensors["qzeros"], tensors["scales"].float(), 4, 128).T
    case("awq", tensors, {"quantization_config": config}, values)
    case("awq-auto-round", tensors, {"quantization_config": {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"}}, values)


def mlx():
    import mlx.core as mx

    for mode, bits, group in [*(("affine", bits, 64) for bits in (2, 3, 4, 5, 6, 8)), ("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)]:
        settings = {"group_size": group, "bits": bits, "mode": mode}
        parts = mx.quantize(mx.random.normal((4, 50, 256)), **settings)
        tensors = {leaf: torch.from_numpy(np.array(part)) for leaf, part in zip(("weight", "scales", "biases"), parts)}
        values = np.array(mx.dequantize(*parts, **settings).astype(mx.float32))
        case(f"mlx-{mode}-{bits}", tensors, {"quantization": {"group_size": 32, "bits": 2, "l": settings}}, torch.from_numpy(values))


def gpt_oss():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = torch.randint(256, (4, 200, 9, 16), dtype=torch.uint8), torch.randint(110, 130, (4, 200, 9), dtype=torch.uint8)
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    case("gpt-oss", {"up_blocks": blocks, "up_scales": scales}, {"quantization_config": {"quant_method": "mxfp4"}}, values, key="l.up")


def comfy_kitchen():
    from comfy_kitchen.tensor import QuantizedTensor

    rotated = dict(per_channel=True, convrot=True)
    for name, layout, shape, options, marker in [
        ("nvfp4", "TensorCoreNVFP4Layout", (400, 208), {}, {}),
        ("nvfp4-padded", "TensorCoreNVFP4Layout", (130, 96), {}, {}),
        ("mxfp8", "TensorCoreMXFP8Layout", (288, 416), {}, {}),
        ("mxfp8-padded", "TensorCoreMXFP8Layout", (70, 100), {}, {"orig_shape": [70, 100]}),
        *((f"int8_tensorwise-{size}", "TensorWiseINT8Layout", (50, 2048), dict(rotated, convrot_groupsize=size), {"params": {"convrot": True, "convrot_groupsize": size}}) for size in (4, 16, 1024)),
        ("convrot_w4a4", "TensorCoreConvRotW4A4Layout", (96, 1536), {}, {"linear_dtype": "int8"}),
    ]:
        weight = QuantizedTensor.from_float(torch.randn(shape) * torch.rand(shape[1]), layout, **options)
        text = json.dumps({"format": name.split("-")[0], **marker}).encode()
        bias = torch.randn(shape[0])
        tensors = {**weight.state_dict("weight"), "bias": bias, "comfy_quant": torch.tensor(list(text), dtype=torch.uint8)}
        case(f"comfy-{name}", tensors, {}, weight.dequantize())
        expect(f"comfy-{name}", {"l.weight": weight.dequantize(), "l.bias": bias})


def modelopt():
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    config, weight = {"quantization_config": {"quant_method": "modelopt"}}, torch.randn(384, 512) * torch.rand(512)
    codes, scale, overall = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    case("modelopt-nvfp4", {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": overall}, config, values)
    codes, scale = MXFP4QTensor.quantize(weight, 32)
    values = codes.dequantize(torch.float32, scale=scale, block_sizes={-1: 32})
    case("modelopt-mxfp4", {"weight": codes._quantized_data, "weight_scale": scale.reshape(384, -1)}, config, values)
    codes, scale = MXFP8QTensor.quantize(weight)
    case("modelopt-mxfp8", {"weight": codes._quantized_data, "weight_scale": scale}, config, codes.dequantize(torch.float32, scale=scale))
    blocks = {-1: 128, -2: 128}
    codes, scale = FP8QTensor.quantize(weight, block_sizes=blocks)
    values = codes.dequantize(torch.float32, scale=scale, block_sizes=blocks)
    case("modelopt-blocks", {"weight": codes._quantized_data, "weight_scale": scale.reshape(3, 1, 4, 1)}, config, values)


for name in sys.argv[2:]:
    globals()[name]()
