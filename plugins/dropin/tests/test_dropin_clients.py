"""Libraries that make their own sessions, on tiny random models. .ci/check-clients runs these."""

import numpy as np
import pytest

import metasched

optimum = pytest.importorskip("optimum.onnxruntime")  # Before the patch, as in many a program.
fastembed = pytest.importorskip("fastembed")
sentence_transformers = pytest.importorskip("sentence_transformers")
torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

TEXTS = ["a cat sat", "the dog sat on a mat", "dog"]
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a cat dog mat on sat the"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("clients")


@pytest.fixture
def patched(folder, monkeypatch):
    """The two libraries of embeddings share one build."""
    monkeypatch.setenv("METASCHED_CACHE", str(folder / "cache"))
    return lambda: metasched.patch_onnxruntime(db=folder / "db", threads=1)


def exported(model, kind, folder):
    model.save_pretrained(folder)
    kind.from_pretrained(folder, export=True).save_pretrained(folder / "onnx")
    return folder


@pytest.fixture(scope="module")
def bert(folder):
    torch.manual_seed(0)
    (folder / "vocab.txt").write_text(WORDS.replace(" ", "\n"))
    tokenizer = transformers.BertTokenizerFast(str(folder / "vocab.txt"), model_max_length=32)
    tokenizer.save_pretrained(folder / "bert")
    config = transformers.BertConfig(
        len(tokenizer), 32, 1, 2, intermediate_size=32, max_position_embeddings=32
    )
    model = transformers.BertModel(config)
    return exported(model, optimum.ORTModelForFeatureExtraction, folder / "bert")


def assert_compiled(session, calls):
    report = metasched.explain(session)
    assert (report.compiled_calls, report.framework_calls) == (calls, 0), report
    assert not report.graphs[0].fallbacks, report


def test_sentence_transformers(bert, patched):
    def embedder():
        return sentence_transformers.SentenceTransformer(str(bert), backend="onnx")

    with patched():
        ours = embedder()
    np.testing.assert_allclose(ours.encode(TEXTS), embedder().encode(TEXTS), atol=1e-5)
    assert_compiled(ours[0].auto_model.session, 1)


def test_fastembed(bert, patched):
    from fastembed.common.model_description import ModelSource, PoolingType

    fastembed.TextEmbedding.add_custom_model(
        "tiny", PoolingType.MEAN, True, ModelSource(hf="tiny"), 32, "onnx/model.onnx"
    )

    def embedder():
        return fastembed.TextEmbedding("tiny", str(bert), specific_model_path=str(bert))

    with patched():
        ours = embedder()
    np.testing.assert_allclose(list(ours.embed(TEXTS)), list(embedder().embed(TEXTS)), atol=1e-5)
    assert_compiled(ours.model.model, 1)


def test_optimums_generate_with_and_without_bindings(folder, patched):
    torch.manual_seed(0)
    config = transformers.GPT2Config(64, 32, 32, 1, 2, initializer_range=0.3, eos_token_id=None)
    kind = optimum.ORTModelForCausalLM
    path = exported(transformers.GPT2LMHeadModel(config), kind, folder / "gpt") / "onnx"

    def generated(model):
        prompt = torch.tensor([[0, 5, 9, 2], [7, 1, 8, 3]])
        options = {"attention_mask": (prompt > 0).long(), "max_new_tokens": 6, "pad_token_id": 0}
        return model.generate(prompt, **options).tolist()

    expected = generated(kind.from_pretrained(path))
    with patched():
        ours = kind.from_pretrained(path)
    for ours.use_io_binding in (False, True):
        assert generated(ours) == expected
    assert_compiled(ours.session, 12)
