"""A zero-shot CLIP classifier, compared with transformers' pipeline."""

from string import ascii_lowercase

import pytest
import transformers

from physpatch import UserError
from tests.support.classifiers import COFFEE_PHOTO, load_single_model, predict_logits

PROMPTS = ["a cup", "a teddy bear", "a shoe"]


def save_tiny_clip(directory):
    word_endings = [f"{letter}</w>" for letter in ascii_lowercase]
    tokens = [*ascii_lowercase, *word_endings, "<|startoftext|>", "<|endoftext|>"]
    encoder_config = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    token_config = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = transformers.CLIPConfig(
        text_config=encoder_config | token_config, vision_config=encoder_config | {"patch_size": 56}
    )
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPTokenizer(vocab=vocabulary, merges=[]).save_pretrained(directory)
    transformers.CLIPImageProcessor().save_pretrained(directory)


def test_zero_shot_clip_matches_pipeline_and_requires_prompts(tmp_path):
    save_tiny_clip(tmp_path)
    pipeline = transformers.pipeline("zero-shot-image-classification", str(tmp_path), device="cpu")
    results = pipeline(COFFEE_PHOTO, candidate_labels=PROMPTS, hypothesis_template="{}")
    expected = {result["label"]: result["score"] for result in results}

    logits = predict_logits(load_single_model(tmp_path, classes=PROMPTS), COFFEE_PHOTO)
    actual = dict(zip(PROMPTS, logits.softmax(1)[0].tolist(), strict=True))
    assert actual == pytest.approx(expected, abs=2e-3)
    with pytest.raises(UserError, match="one text prompt per class"):
        load_single_model(tmp_path)
