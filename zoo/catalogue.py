"""Lists the zoo's networks. It imports no framework, so that listing them is instant."""

from dataclasses import dataclass, field, replace
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Network:
    """One entry of the zoo: how to build the network, and its size."""

    factory: str
    """`module:callable` in `networks`. It takes a sample's shape, the classes and `settings`."""
    family: str
    source: str
    input_shape: Shape
    """The shape of one sample."""
    classes: int
    """0 if it does not classify."""
    parameters: int
    flops: int
    """The FLOPs of one sample's forward pass."""
    cpu_batch: int
    gpu_batch: int
    """The default batch size on a GPU. Training at it fits in 8 GB."""
    loss: str | None = None
    """One of `samegraph.graph.loss.LOSSES`; by default, softmax cross-entropy."""
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Shape | None] = field(default_factory=lambda: {"input": None})
    """The inputs by name, each with its shape, or None if that is `input_shape`."""
    outputs: tuple[str, ...] = ("logits",)
    takes_tokens: bool = False
    is_exact: bool = True
    """False if the export rounds a constant, as it does attention's scale or a pool's divisor."""
    trained: str | None = None
    """The weights that `--pretrained` loads."""


_IMAGENET, _MNIST, _CIFAR = (3, 224, 224), (1, 28, 28), (3, 32, 32)
_CONVNET, _TF, _DL4J, _KERAS = "convnet-benchmarks", "TensorFlow", "dl4j-benchmark", "Keras"
_TF_CNN = "tf_cnn_benchmarks"
# Counts are the parameters, the FLOPs, and the batches on a CPU and on a GPU.
_Counts = tuple[int, int, int, int]


def _torchvision(name: str, counts: _Counts, side: int = 224, **settings: Any) -> Network:
    network = _cnn("libraries:from_torchvision", "torchvision", (3, side, side), 1000, counts)
    # timm publishes weights for the same ResNets, and as safetensors.
    trained = f"timm:{name}.a1_in1k" if name.startswith("resnet") else f"torchvision:{name}"
    return replace(network, settings={"name": name} | settings, trained=trained)


def _timm(name: str, tag: str | None, counts: _Counts, side: int) -> Network:
    network = _cnn("libraries:from_timm", "timm", (3, side, side), 1000, counts)
    return replace(network, settings={"name": name}, trained=tag and f"timm:{name}.{tag}")


def _cnn(factory: str, source: str, shape: Shape, classes: int, counts: _Counts) -> Network:
    return Network(factory, "cnn", source, shape, classes, *counts)


def _cifar(kind: str, depth: int, counts: _Counts, **settings: Any) -> Network:
    paper = {"resnet": "1512.03385", "resnet_v2": "1603.05027", "densenet": "1608.06993"}[kind]
    network = _cnn(f"cifar:{kind}", f"arXiv {paper}", _CIFAR, 10, counts)
    return replace(network, settings={"depth": depth} | settings)


def _keras(factory: str, family: str, shape: Shape, classes: int, counts: _Counts) -> Network:
    return Network(factory, family, _KERAS, shape, classes, *counts)


def _imdb(factory: str, family: str, tokens: int, counts: _Counts, **settings: Any) -> Network:
    network = _keras(f"sequences:{factory}", family, (tokens,), 1, counts)
    return replace(network, takes_tokens=True, settings=settings, loss="binary")


def _babi(
    factory: str, story: int, question: int, words: int, counts: _Counts, **settings: Any
) -> Network:
    network = _keras(f"babi:{factory}", "rnn", (story,), words, counts)
    inputs: dict[str, Shape | None] = {"story": None, "question": (question,)}
    return replace(network, inputs=inputs, takes_tokens=True, settings=settings)


def _vae(factory: str, shape: Shape, counts: _Counts) -> Network:
    return replace(
        _keras(f"embedders:{factory}", "autoencoder", shape, 0, counts),
        loss="variational",
        inputs={"input": None, "noise": (2,)},
        outputs=("logits", "mean", "log_variance"),
    )


def _language(factory: str, source: str, classes: int, counts: _Counts, *inputs: str) -> Network:
    network = Network(f"transformers:{factory}", "transformer", source, (128,), classes, *counts)
    named: dict[str, Shape | None] = dict.fromkeys(("input_ids", *inputs))
    return replace(network, inputs=named, takes_tokens=True, is_exact=False)


def _steps(kind: str, source: str, counts: _Counts) -> Network:
    network = Network("sequences:SmallRnn", "rnn", source, (128, 256), 32, *counts)
    return replace(network, settings={"kind": kind})


NETWORKS = {
    "googlenet": _cnn(
        "googlenet:GoogLeNet", _CONVNET, _IMAGENET, 1000, (6_998_552, 3_165_343_744, 4, 128)
    ),
    "alexnet": _torchvision("alexnet", (61_100_840, 1_428_376_960, 8, 128)),
    "alexnet_caffe": _cnn(
        "plain:alexnet_caffe", "Caffe", (3, 227, 227), 1000, (60_965_224, 1_448_813_632, 8, 128)
    ),
    "overfeat": _cnn(
        "plain:overfeat", _CONVNET, (3, 231, 231), 1000, (145_920_872, 5_602_807_808, 4, 128)
    ),
    "vgg11": _torchvision("vgg11", (132_863_336, 15_218_180_096, 2, 32)),
    "vgg16": _torchvision("vgg16", (138_357_544, 30_940_528_640, 2, 32)),
    "vgg19": _torchvision("vgg19", (143_667_240, 39_264_124_928, 2, 32)),
    "resnet18": _torchvision("resnet18", (11_689_512, 3_628_146_688, 8, 128)),
    "resnet34": _torchvision("resnet34", (21_797_672, 7_327_522_816, 4, 64)),
    "resnet50": _torchvision("resnet50", (25_557_032, 8_178_368_512, 4, 32)),
    "resnet101": _torchvision("resnet101", (44_549_160, 15_602_810_880, 2, 32)),
    "resnet152": _torchvision("resnet152", (60_192_808, 23_027_253_248, 2, 16)),
    "resnet50_v2": _timm("resnetv2_50", "a1h_in1k", (25_549_352, 8_178_368_512, 4, 32), 224),
    "resnet101_v2": _timm("resnetv2_101", "a1h_in1k", (44_541_480, 15_602_810_880, 2, 32), 224),
    "resnet152_v2": _timm("resnetv2_152", None, (60_185_128, 23_027_253_248, 2, 16), 224),
    "inception3": replace(
        _torchvision("inception_v3", (23_834_568, 11_426_432_192, 2, 32), 299),
        settings={"name": "inception_v3", "aux_logits": False, "init_weights": False},
    ),
    "inception4": _timm("inception_v4", "tf_in1k", (42_679_816, 24_507_949_248, 2, 16), 299),
    "nasnet": replace(
        _cnn("nasnet:NasnetMobile", "timm", _IMAGENET, 1000, (5_289_978, 1_127_277_632, 4, 32)),
        is_exact=False,
    ),
    "nasnet_large": replace(
        _timm("nasnetalarge", "tf_in1k", (88_753_150, 47_566_829_316, 2, 4), 331),
        is_exact=False,
    ),
    "densenet121": _torchvision("densenet121", (7_978_856, 5_668_323_328, 2, 32)),
    "mobilenet_v2": _torchvision("mobilenet_v2", (3_504_872, 601_548_544, 8, 64)),
    "efficientnet_b0": _torchvision(
        "efficientnet_b0", (5_288_548, 771_629_504, 4, 32), stochastic_depth_prob=0
    ),
    "convnext_tiny": _torchvision(
        "convnext_tiny", (28_589_128, 8_911_062_528, 2, 32), stochastic_depth_prob=0
    ),
    "resnet20": _cifar("resnet", 20, (269_722, 81_102_080, 32, 128)),
    "resnet32": _cifar("resnet", 32, (464_154, 137_725_184, 32, 128)),
    "resnet44": _cifar("resnet", 44, (658_586, 194_348_288, 16, 128)),
    "resnet56": _cifar("resnet", 56, (853_018, 250_971_392, 16, 128)),
    "resnet110": _cifar("resnet", 110, (1_727_962, 505_775_360, 8, 128)),
    "resnet20_v2": _cifar("resnet_v2", 20, (269_754, 81_102_080, 32, 128)),
    "resnet32_v2": _cifar("resnet_v2", 32, (464_186, 137_725_184, 32, 128)),
    "resnet44_v2": _cifar("resnet_v2", 44, (658_618, 194_348_288, 16, 128)),
    "resnet56_v2": _cifar("resnet_v2", 56, (853_050, 250_971_392, 16, 128)),
    "resnet110_v2": _cifar("resnet_v2", 110, (1_727_994, 505_775_360, 8, 128)),
    "densenet40_k12": _cifar("densenet", 40, (1_019_722, 529_625_856, 8, 64)),
    "densenet100_k12": _cifar("densenet", 100, (6_979_642, 3_539_032_896, 2, 32)),
    "densenet100_k24": _cifar("densenet", 100, (27_249_082, 13_778_695_488, 2, 8), growth=24),
    "lenet": _cnn("plain:lenet", "Caffe", _MNIST, 10, (431_080, 4_586_000, 64, 256)),
    "mnist_deep": _cnn("plain:mnist_deep", _TF, _MNIST, 10, (3_274_634, 27_767_808, 50, 50)),
    "mnist_cnn": _cnn("plain:mnist_cnn", _KERAS, _MNIST, 10, (600_810, 12_188_416, 64, 128)),
    "mnist_transfer_cnn": replace(
        _cnn("plain:mnist_transfer_cnn", _KERAS, _MNIST, 5, (590_597, 12_187_136, 64, 128)),
        loss="transfer",
    ),
    "cifar10_cnn": _cnn("plain:cifar10_cnn", _KERAS, _CIFAR, 10, (1_250_858, 41_482_240, 32, 32)),
    "dl4j_alexnet": _cnn(
        "plain:dl4j_alexnet", _DL4J, _IMAGENET, 1000, (24_400_680, 514_354_560, 8, 128)
    ),
    "dl4j_lenet": _cnn("plain:lenet", _DL4J, _IMAGENET, 1000, (70_753_070, 848_450_000, 4, 64)),
    "dl4j_vgg16": _cnn(
        "plain:dl4j_vgg16", _DL4J, _IMAGENET, 1000, (39_803_688, 30_743_437_312, 2, 32)
    ),
    "simplecnn": _cnn(
        "plain:simplecnn", _DL4J, (3, 128, 128), 1000, (65_537_064, 132_644_864, 8, 128)
    ),
    "inception_resnet_v1": _cnn(
        "faces:inception_resnet_v1",
        "arXiv 1602.07261",
        (3, 160, 160),
        1000,
        (21_321_832, 2_805_450_432, 4, 32),
    ),
    "facenet_nn4": _cnn(
        "faces:facenet_nn4", "arXiv 1503.03832", (3, 96, 96), 1000, (7_072_952, 577_996_800, 8, 128)
    ),
    "unet_small": replace(
        _cnn("unet:UNet", "arXiv 1505.04597", (3, 128, 128), 2, (1_942_594, 1_516_765_184, 4, 32)),
        loss="pixels",
    ),
    "ssd300": replace(
        _cnn("ssd:Ssd", _TF_CNN, (3, 300, 300), 81, (19_972_534, 31_724_157_440, 2, 16)),
        loss="multibox",
        outputs=("logits", "boxes"),
    ),
    "imdb_cnn": _imdb("ImdbCnn", "cnn", 400, (350_751, 29_975_500, 32, 32)),
    "pretrained_word_embeddings": replace(
        _keras("sequences:FrozenEmbeddingCnn", "cnn", (1000,), 20, (247_316, 165_209_088, 16, 128)),
        loss="transfer",
        takes_tokens=True,
    ),
    "trivial": Network(
        "plain:trivial", "mlp", _TF_CNN, (3, 227, 227), 1000, 4_259_780, 8_509_366, 32, 32
    ),
    "mlp_small": Network("plain:mlp_small", "mlp", _DL4J, (256,), 32, 673_312, 1_343_488, 64, 256),
    "mnist_mlp": _keras("plain:mnist_mlp", "mlp", (784,), 10, (669_706, 1_337_344, 128, 128)),
    "antirectifier": _keras("plain:antirectifier", "mlp", (784,), 10, (337_418, 673_792, 128, 128)),
    "reuters_mlp": _keras("plain:reuters_mlp", "mlp", (1000,), 46, (536_110, 1_071_104, 32, 32)),
    "imdb_fasttext": _imdb("FastText", "mlp", 400, (1_000_051, 100, 32, 32)),
    "mnist_siamese": replace(
        _keras("embedders:Siamese", "mlp", (784,), 0, (133_504, 532_480, 128, 128)),
        loss="contrastive",
        inputs={"first": None, "second": None},
        outputs=("distance",),
    ),
    "ncf": replace(
        Network("ncf:Ncf", "mlp", _TF_CNN, (1,), 1, 31_832_577, 213_248, 512, 2048),
        loss="binary",
        inputs={"user": None, "item": None},
        takes_tokens=True,
    ),
    "rnn_small": _steps("lstm", _DL4J, (1_060_896, 270_532_608, 8, 64)),
    "gru_small": _steps("gru", "rnn_small with GRUs", (797_728, 203_423_744, 8, 64)),
    "imdb_lstm": _imdb("ImdbLstm", "rnn", 80, (2_692_225, 20_971_776, 32, 32)),
    "imdb_bilstm": _imdb("ImdbLstm", "rnn", 100, (2_659_457, 19_661_056, 32, 32), directions=2),
    "imdb_cnn_lstm": _imdb("ImdbCnnLstm", "rnn", 100, (2_639_175, 9_665_420, 30, 30)),
    "mnist_irnn": _keras("sequences:Irnn", "rnn", (784, 1), 10, (11_310, 15_838_800, 32, 32)),
    "mnist_hierarchical_rnn": _keras(
        "sequences:HierarchicalRnn", "rnn", (28, 28), 10, (200_458, 110_905_856, 32, 32)
    ),
    "addition_rnn": _keras(
        "sequences:AdditionRnn", "rnn", (7, 12), 12, (206_348, 2_064_384, 128, 128)
    ),
    "lstm_text_generation": _keras(
        "sequences:NextCharacter", "rnn", (40, 57), 57, (103_097, 7_592_192, 128, 128)
    ),
    "stateful_lstm": replace(
        _keras("sequences:StatefulLstm", "rnn", (1, 1), 0, (31_051, 60_500, 25, 25)),
        loss="forecast",
        inputs={"input": None, "hidden": (2, 50), "cell": (2, 50)},
        outputs=("prediction", "next_hidden", "next_cell"),
    ),
    "babi_rnn": _babi("BabiRnn", 552, 5, 36, (46_236, 22_283_600, 32, 32)),
    "babi_memnn": _babi("MemoryNetwork", 68, 4, 22, (24_878, 204_160, 32, 32), question_length=4),
    "conv_lstm": replace(
        _keras("conv_lstm:NextFrames", "rnn", (15, 1, 40, 40), 0, (405_961, 18_702_720_000, 2, 10)),
        loss="binary",
    ),
    "image_ocr": replace(
        _keras("transcribers:ImageOcr", "rnn", (1, 128, 64), 28, (4_868_588, 322_437_120, 8, 32)),
        loss="ctc",
    ),
    "deepspeech2": replace(
        Network(
            "transcribers:DeepSpeech2",
            "rnn",
            _TF_CNN,
            (300, 161),
            29,
            83_526_333,
            15_703_987_200,
            2,
            16,
        ),
        loss="ctc",
    ),
    "vae": _vae("vae", (784,), (404_244, 805_888, 100, 100)),
    "vae_deconv": _vae("vae_deconv", _MNIST, (3_410_058, 79_185_536, 20, 100)),
    "mnist_swwae": replace(
        _keras(
            "swwae:WhatWhereAutoencoder",
            "autoencoder",
            (1, 32, 32),
            0,
            (689_337, 19_206_144, 32, 128),
        ),
        loss="squares",
        outputs=("pixels",),
    ),
    "vit_b_16": replace(
        _torchvision("vit_b_16", (86_567_656, 35_127_656_448, 2, 32)),
        family="transformer",
        is_exact=False,
    ),
    "bert_base": _language(
        "Bert",
        "arXiv 1810.04805",
        2,
        (109_483_778, 22_348_434_432, 2, 32),
        "attention_mask",
        "token_type_ids",
    ),
    "gpt2_small": _language("Gpt2", "OpenAI", 50_257, (124_439_808, 32_228_179_968, 2, 8)),
    "llama_small": replace(
        _language("Llama", "arXiv 2307.09288", 4096, (4_868_352, 1_044_381_696, 8, 64)),
        factory="llama:Llama",
    ),
}

ALIASES = {
    "resnet50_v1.5": "resnet50",
    **{f"official_resnet{depth}": f"resnet{depth}" for depth in (18, 34, 50, 101, 152)},
    **{f"official_resnet{depth}_v2": f"resnet{depth}_v2" for depth in (50, 101, 152)},
}
"""tf_cnn_benchmarks' other names for these networks."""
