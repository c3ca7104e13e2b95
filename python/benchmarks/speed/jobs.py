"""What is timed, as command lines.

A file in `made/` is made when it is first needed. One in `data/` is looked for in the folders of `--data`, and its job
is skipped if it is in none.
"""

from typing import NamedTuple

FACES = ("command", "python", "rust")


class Job(NamedTuple):
    feature: str
    name: str
    line: str
    faces: tuple[str, ...] = FACES


def plan(model: str, devices: int, batch: int, seq: int | None = None, more: str = "--loss cross-entropy") -> str:
    sizes = f"--dim batch={batch}" + (f" --dim seq={seq}" if seq else "")
    return f"plan {model} --cluster h100:{devices} {sizes} {more}"


def read(model: str, seq: int | None = None) -> str:
    """The least that can be asked of a model, so that reading it is most of the work."""
    return plan(model, 1, 8, seq, "--inference --memory 100TB")


LLAMA, LLAMA_70B, TINY = "examples/llama-3-8b.onnx", "data/llama-3-70b.onnx", "testdata/models/tiny/llama.onnx"
FULL, DLRM = "testdata/models/full", "examples/dlrm.onnx"
SMALL_MINDIR, MINDIR = "testdata/mindspore/gpt.mindir", "examples/gpt-12.mindir"
LOSS, FUSED = "--loss cross-entropy", "--table-optimizer rowwise-adagrad"
PINS = "--search propagate --pin *.up_proj=[[8,1,1],[1,8]] --pin *.down_proj=[[8,1,8],[8,1]]"
NO_PYTHON, PYTHON = ("command", "rust"), ("python",)

# The plans that are explained, compared and reported.
VIEWED = {
    "tiny-Llama": plan(TINY, 4, 8, 16),
    "80-layers": plan("made/decoder-80.toml", 1024, 1024, 2048) + " --mesh 128x8",
    "800-layers": plan("made/decoder-800.toml", 1024, 1024, 2048) + " --mesh 128x8 --memory 800GiB",
}
# The files in `made/` that a command writes, when its line ends with their path.
WRITTEN = {
    **{f"{name}.json": f"{line} -o" for name, line in VIEWED.items()},
    **{f"{name}-bytes.json": f"{line} --objective bytes -o" for name, line in VIEWED.items()},
    "26-tables.json": plan(DLRM, 8, 65536, more=FUSED) + " -o",
    "2600-tables.json": plan("made/tables-2600.onnx", 64, 16384, more=FUSED) + " -o",
    "small-mindir.json": f"plan {SMALL_MINDIR} --cluster h100:8 -o",
    "mindir.json": f"plan {MINDIR} --cluster h100:64 -o",
    "tiny-problem.json": plan(TINY, 4, 8, 16) + " --emit-problem",
    "8b-problem.json": plan(LLAMA, 64, 64, 4096) + " --mesh 8x8 --memory 28GiB --emit-problem",
}

JOBS = [
    Job("import", "ONNX, tiny", read(TINY, 16)),
    Job("import", "ONNX, Llama-3-8B", read(LLAMA, 1024)),
    Job("import", "ONNX, Llama-3-70B", read(LLAMA_70B, 1024)),
    Job("import", "ONNX, 260 tables", read("made/tables-260.onnx")),
    Job("import", "ONNX, 2,600 tables", read("made/tables-2600.onnx")),
    Job("import", ".pt2, ConvNeXt", read("made/convnext.pt2")),
    Job("import", ".pt2, U-Net", read("made/unet.pt2")),
    Job("import", "MindIR, GPT of 1 layer", f"plan {SMALL_MINDIR} --cluster h100:1 --inference"),
    Job("import", "MindIR, GPT of 12 layers", f"plan {MINDIR} --cluster h100:1 --inference --memory 100TB"),
    Job("import", "decoder, 80 layers", read("made/decoder-80.toml", 1024)),
    Job("import", "decoder, 800 layers", read("made/decoder-800.toml", 1024)),
    Job("exact", "tiny Llama on 8", plan(TINY, 8, 8, 16)),
    Job("exact", "Llama-3-8B on 8x8", plan(LLAMA, 64, 64, 4096) + " --mesh 8x8"),
    Job("exact", "Llama-3-8B on 64", plan(LLAMA, 64, 64, 4096)),
    Job("exact", "Llama-3-70B on 64", plan(LLAMA_70B, 64, 64, 2048)),
    Job("exact", "Llama-3-70B on 1,024", plan(LLAMA_70B, 1024, 2048, 8192)),
    Job("exact", "Llama-3-70B on 16, inference", plan(LLAMA_70B, 16, 1, 4096, "--inference")),
    Job("exact", "Llama-3-70B on 8, where nothing fits", plan(LLAMA_70B, 8, 8, 4096)),
    Job("exact", "Mixtral-8x7B on 64", plan("data/mixtral-8x7b.onnx", 64, 64, 4096)),
    Job("exact", "GPT-2 on 64", plan(f"{FULL}/gpt2.onnx", 64, 256, 1024)),
    Job("exact", "BERT base on 64", plan("data/bert-base.onnx", 64, 1024, 512, "")),
    Job("exact", "T5 small on 64", plan(f"{FULL}/t5-small.onnx", 64, 1024, 512) + " --dim dec_seq=128"),
    Job("exact", "ViT base on 64", plan("data/vit-base.onnx", 64, 4096)),
    Job("exact", "ResNet-50 on 64", plan(f"{FULL}/resnet-50.onnx", 64, 8192)),
    Job("exact", "DLRM on 64", plan(DLRM, 64, 65536, more="")),
    Job("exact", "MindIR, GPT of 12 layers on 64", f"plan {MINDIR} --cluster h100:64"),
    Job("recursive", "MindIR, GPT of 12 layers on 4,096", f"plan {MINDIR} --cluster h100:4096 --search recursive"),
    Job("recursive", "tiny Llama on 8", plan(TINY, 8, 8, 16) + " --search recursive"),
    Job("recursive", "Llama-3-70B on 16,384", plan(LLAMA_70B, 16384, 4096, 4096) + " --search recursive"),
    Job("propagate", "tiny Llama on 64", plan(TINY, 64, 8, 16) + f" {PINS}"),
    Job("propagate", "Llama-3-8B on 64", plan(LLAMA, 64, 64, 4096) + f" {PINS}"),
    Job("recipe", "Llama-3-8B on 64", plan(LLAMA, 64, 64, 4096) + " --recipe fsdp=8,tp=8"),
    Job("untuned", "U-Net on 64", plan("made/unet.pt2", 64, 32, more="")),
    Job("untuned", "ConvNeXt on 64", plan("made/convnext.pt2", 64, 4096, more="")),
    Job("untuned", "Swin on 64", plan("made/swin.pt2", 64, 4096, more="")),
    Job("untuned", "Whisper on 64", plan("made/whisper.pt2", 64, 256, more="")),
    Job("growth", "80 layers on 1,024", plan("made/decoder-80.toml", 1024, 1024, 2048)),
    Job("growth", "800 layers on 1,024", plan("made/decoder-800.toml", 1024, 1024, 2048)),
    Job("growth", "80 layers on 10,240", plan("made/decoder-80.toml", 10240, 10240, 2048)),
    Job("growth", "80 layers on 102,400", plan("made/decoder-80.toml", 102400, 102400, 2048)),
    *(
        Job("growth", f"{size * times:,} {noun} on 64", plan(f"made/{kind}-{size * times}.onnx", 64, batch))
        for kind, size, noun, batch in [
            ("unlike", 30, "unlike blocks", 512),
            ("densenet", 60, "DenseNet layers", 1024),
            ("branches", 16, "branches", 1024),
            ("wired", 30, "randomly wired layers", 512),
        ]
        for times in (1, 10)
    ),
    *(
        Job(
            "growth",
            f"{count:,} {kind}tables on {devices}",
            plan(f"made/tables-{count}.onnx", devices, 16384, more=more),
        )
        for kind, more in [("", LOSS), ("fused ", f"{LOSS} {FUSED}")]
        for count, devices in [(26, 64), (260, 64), (2600, 64), (260, 640)]
    ),
    *(
        Job(
            "growth",
            f"{count} unlike blocks on 64, short of memory",
            plan(f"made/unlike-{count}.onnx", 64, 16384) + more,
        )
        for count, more in [(10, " --memory 10GiB"), (100, " --memory 100GiB")]
    ),
    Job("verify", "tiny Llama on 4", f"verify {TINY} --cluster h100:4 --dim batch=8 --dim seq=16", NO_PYTHON),
    Job(
        "verify",
        "tiny Llama on 8, 20 random plans",
        f"verify {TINY} --cluster h100:8 --dim batch=8 --dim seq=16 --random 20",
        NO_PYTHON,
    ),
    Job("verify", "a module of 2 layers on 4", "verify-module 2", PYTHON),
    Job("op", "MatMul on 8", "op MatMul --input 64x128 --input 128x32:param --cluster h100:8", NO_PYTHON),
    Job(
        "op",
        "Conv on 16,384",
        "op Conv --input 1024x256x66x66 --input 256x256x3x3:param --cluster h100:16384",
        NO_PYTHON,
    ),
    Job("solve", "tiny Llama", "solve made/tiny-problem.json", NO_PYTHON),
    Job("solve", "Llama-3-8B in 28 GiB", "solve made/8b-problem.json", NO_PYTHON),
    Job("solve", "the contest's A", "solve data/A.json.gz", NO_PYTHON),
    *(
        Job(feature, name.replace("-", " ") + detail, line.format(f"made/{name}"))
        for feature, detail, line in [
            ("explain", "", "explain {}.json"),
            ("explain", ", one operator", "explain {}.json *.layers.1.mlp.up_proj"),
            ("diff", "", "diff {0}.json {0}-bytes.json"),
            ("report", "", "report {}.json"),
        ]
        for name in VIEWED
    ),
    Job("export", "TorchRec, 26 tables", "export made/26-tables.json --to torchrec"),
    Job("export", "TorchRec, 2,600 tables", "export made/2600-tables.json --to torchrec"),
    Job("export", "MindSpore, GPT of 1 layer", "export made/small-mindir.json --to mindspore"),
    Job("export", "MindSpore, GPT of 12 layers", "export made/mindir.json --to mindspore"),
    Job("capture", "Llama of 3 layers", "capture 3", PYTHON),
    Job("capture", "Llama-3-8B", "capture 32", PYTHON),
    Job("parallelize", "Llama of 3 layers on 64", "parallelize 3", PYTHON),
    Job("parallelize", "Llama-3-8B on 64", "parallelize 32", PYTHON),
]
