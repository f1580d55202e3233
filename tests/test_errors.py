from pathlib import Path

import pytest

from physpatch.errors import UserError, format_option, use_command_line_names, wrap_errors


@pytest.mark.parametrize(
    ("arguments", "expected_keyword", "expected_option"),
    [
        (["max_size"], "max_size", "--max-size"),
        (["copies", 0], "copies=0", "--copies 0"),
        (["bgr", True], "bgr=True", "--bgr"),
        (["label", "tiger cat"], "label='tiger cat'", '--label "tiger cat"'),
        (["scale", (0.5, 1.0)], "scale=(0.5, 1.0)", "--scale 0.5 1"),
        (["out", Path("run")], "out='run'", "--out run"),
    ],
)
def test_format_option_uses_syntax_of_active_interface(
    arguments, expected_keyword, expected_option
):
    with use_command_line_names():
        assert format_option(*arguments) == expected_option
    assert format_option(*arguments) == expected_keyword


def test_format_option_uses_flag_only_on_command_line():
    assert format_option("attacks", "pgd", flag="--attack") == "attacks='pgd'"
    with use_command_line_names():
        assert format_option("attacks", "pgd", flag="--attack") == "--attack pgd"


def test_wrap_errors_quotes_first_line_of_cause():
    with pytest.raises(UserError) as error_info, wrap_errors("Cannot read a.png", "Copy it."):
        raise RuntimeError("bad header.\ntraceback")
    assert str(error_info.value) == "Cannot read a.png: bad header.\nCopy it."


@pytest.mark.parametrize(
    ("error", "wrapped_type"), [(UserError("original"), Exception), (KeyError("key"), OSError)]
)
def test_wrap_errors_propagates_user_errors_and_other_types(error, wrapped_type):
    with pytest.raises(type(error)) as error_info, wrap_errors("Failed", "Retry.", wrapped_type):
        raise error
    assert error_info.value is error
