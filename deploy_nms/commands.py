"""Command lines that are printed for a user to paste into a shell."""

import os
import shlex
from collections.abc import Mapping
from typing import Any


def command_line(command: str, model: str | os.PathLike[str], options: Mapping[str, Any]) -> str:
    """`options` go by their names in Python. One that is None is left out."""
    path = os.fspath(model)
    words = ["deploy-nms", command, f"./{path}" if path.startswith("-") else path]
    for name, value in options.items():
        flag = "-o" if name == "output" else "--" + name.replace("_", "-")
        several = isinstance(value, list | tuple)
        if isinstance(value, bool):
            words.append(flag if value else flag.replace("--", "--no-"))
        elif name == "carry" and several:
            words += [word for tensor in value for word in (flag, tensor)]
        elif value is not None:
            words += [flag, ",".join(map(str, value)) if several else str(value)]
    return " ".join(map(_shell_word, words))


def _shell_word(word: str) -> str:
    """What a terminal must not be sent is spelled in bytes, which the shell puts back."""
    if word.isprintable():
        return shlex.quote(word)
    letters = (
        letter
        if letter.isprintable() and letter not in "\\'"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(letter))
        for letter in word
    )
    return f"$'{''.join(letters)}'"
