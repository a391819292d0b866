"""A dump's entries, as msprobe names and nests them. `docs/dump-format.md` describes the files."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, NamedTuple, cast

FORMAT_VERSION = 1
TENSOR_DIRECTORY = "dump_tensor_data"
ERROR_LOG = "dump_error_info.log"
MODULE_PREFIXES = ("Module", "Cell")
UPDATING = ("optimizer", "clip_grad")
"""The parents of the calls that a weight's update makes."""
STATISTICS = ("Max", "Min", "Mean", "Norm", "nans", "infs")
MAX_NESTING = 32
REPEAT = 1_000_000
"""Added to the number for each further backward through one call, to keep names unique."""

Direction = Literal["forward", "backward", "parameters_grad", "debug", ""]
Side = Literal["input", "output", "parameters"]

_MODULE = re.compile(r"(Module|Cell)\.(.+)\.(forward|backward|parameters_grad)(?:\.(\d{1,18}))?", re.S)
_API = re.compile(r"([^.]+)\.(.+)\.(\d{1,18})\.(forward|backward)", re.S)
_SAVED = re.compile(r"(.+)\.(\d{1,18})\.debug", re.S)
_FRAME = re.compile(r"File (.*?), line (\d{1,18}), in (.*?)(?:, \n\s*(.*))?", re.S)
_FRAMEWORK_FILE = re.compile(
    r"[/\\](?:(?:site|dist)-packages[/\\](?:torch|torch_npu|mindspore)|msprobe[/\\](?:core|pytorch|mindspore))[/\\]"
    r"|^<frozen "
)
_OPERATOR = re.compile(r"__[ri]?(add|sub|mul|truediv|div|floordiv|mod|pow|matmul|and|or|xor|lshift|rshift)__")
_TAKES_WEIGHTS = re.compile(
    r"linear|addmm|prelu|embedding|conv(transpose)?\dd|convolution|.*(layer|rms|group|batch)norm"
)
_SYNONYMS = {
    "truediv": "div",
    "truedivide": "div",
    "divide": "div",
    "realdiv": "div",
    "multiply": "mul",
    "subtract": "sub",
    "rsub": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "clip": "clamp",
    "dense": "linear",
    "logicaland": "and",
    "logicalor": "or",
    "logicalnot": "invert",
}


class EntryName(NamedTuple):
    prefix: str
    """Such as `Functional` or `Module`; empty for a saved value."""
    subject: str
    """The API, `<path>.<Class>` of a module, or the name of a saved value."""
    direction: Direction
    number: int

    @classmethod
    @lru_cache(1024)
    def parse(cls, name: str) -> EntryName:
        """A name of no known form is all subject."""
        if found := _MODULE.fullmatch(name):
            return cls(found[1], found[2], cast(Direction, found[3]), int(found[4] or 0))
        if found := _API.fullmatch(name):
            return cls(found[1], found[2], cast(Direction, found[4]), int(found[3]))
        if found := _SAVED.fullmatch(name):
            return cls("", found[1], "debug", int(found[2]))
        return cls("", name, "", 0)

    @property
    def is_module(self) -> bool:
        return self.prefix in MODULE_PREFIXES

    @property
    def label(self) -> str:
        """Such as `Torch.log`."""
        return f"{self.prefix}.{self.subject}"

    @property
    def forward(self) -> EntryName:
        return self._replace(direction="forward")

    @property
    def forward_call(self) -> EntryName:
        """Also of a further backward through the same graph."""
        return self if self.direction == "forward" else self.forward._replace(number=self.number % REPEAT)

    @property
    def module_path(self) -> str:
        return self.subject.rpartition(".")[0]

    @property
    def operation(self) -> str:
        """One spelling for all: `mul` for `Tensor.__rmul__`, `maskedfill` for `masked_fill_`, a module's class."""
        return _operation(self.subject.split(".")[0 if self.prefix == "Aten" else -1])

    def __str__(self) -> str:
        if self.is_module:
            return f"{self.prefix}.{self.subject}.{self.direction}.{self.number}"
        if not self.direction:
            return self.subject
        return f"{self.prefix and self.prefix + '.'}{self.subject}.{self.number}.{self.direction}"


@lru_cache(4096)
def _operation(word: str) -> str:
    operator = _OPERATOR.fullmatch(word)
    plain = operator[1] if operator else word.removesuffix("Ext").removesuffix("_ext").replace("_", "").lower()
    return _SYNONYMS.get(plain, plain)


class Leaf(NamedTuple):
    """A tensor, a scalar or None, somewhere in an entry."""

    side: Side
    path: tuple[str, ...]
    """The position or keyword, then the way through any containers."""
    value: dict[str, Any] | None

    @property
    def slot(self) -> str:
        """As `compare` names it after the entry's name, such as `input.1`."""
        return ".".join((self.side, *self.path))

    @property
    def is_tensor(self) -> bool:
        return self.value is not None and "shape" in self.value and "dtype" in self.value

    @property
    def is_stored(self) -> bool:
        name = self.get("data_name")
        return isinstance(name, str) and name not in ("", "-1")  # msprobe's mark for a tensor that it did not save

    @property
    def dtype(self) -> str:
        """The same for every framework, such as `bfloat16`."""
        return str(self.get("dtype")).rpartition(".")[2].lower()

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.get("shape")
        try:
            return tuple(map(int, shape[:64])) if isinstance(shape, list) else ()
        except (TypeError, ValueError, OverflowError):
            return ()

    @property
    def size(self) -> int:
        return min(abs(math.prod(self.shape)), 2**63)

    def get(self, key: str) -> Any:
        return None if self.value is None else self.value.get(key)

    def number(self, key: str) -> float | None:
        """A statistic, or a scalar's `value`; None where the file holds no number. Old files spell NaN as text."""
        try:
            return None if (value := self.get(key)) is None else float(value)
        except (TypeError, ValueError, OverflowError):
            return None


class Frame(NamedTuple):
    file: str
    line: str
    function: str
    code: str

    @classmethod
    def parse(cls, text: str) -> Frame | None:
        found = _FRAME.fullmatch(text)
        return found and cls(*found.groups(""))

    @classmethod
    def source_among(cls, texts: Sequence[str]) -> Frame | None:
        """The innermost that is not the framework's own."""
        frames = [frame for text in texts if (frame := cls.parse(text))]
        return next((frame for frame in frames if not frame.is_framework), frames[0] if frames else None)

    @property
    def is_framework(self) -> bool:
        return bool(_FRAMEWORK_FILE.search(self.file))

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(slots=True, eq=False)
class Entry:
    name: str
    content: Any
    """As the JSON file holds it."""
    parent: str | None = None
    frames: Sequence[str] = ()
    """Innermost first. A backward entry has those of its forward call."""

    def leaves(self) -> Iterator[Leaf]:
        """Parameter gradients and saved values count as outputs."""
        if EntryName.parse(self.name).direction in ("parameters_grad", "debug") or not isinstance(self.content, dict):
            yield from _leaves("output", (), self.content)
            return
        for key, side in _SIDES:
            if self.content.get(key) is not None:
                yield from _leaves(side, (), self.content[key])

    def weight_name(self, leaf: Leaf) -> str | None:
        """None where the leaf is no weight, and empty where the dump does not name it."""
        if isinstance(named := leaf.get("parameter"), str) and named:
            return named
        name = EntryName.parse(self.name)
        if leaf.side == "parameters":
            return ".".join((name.module_path, *leaf.path)).lstrip(".")
        if leaf.side != "input" or name.direction != "forward" or not leaf.is_tensor:
            return None
        # msprobe does not mark parameters, so their place among the arguments has to tell.
        data = ("1", "mat1") if name.operation == "addmm" else ("0", "input")
        takes_weights = not name.is_module and _TAKES_WEIGHTS.fullmatch(name.operation)
        placed = takes_weights and "".join(leaf.path[:1]) not in data and "float" in leaf.dtype
        return "" if placed or named == "" else None

    @property
    def module_path(self) -> str | None:
        """Of the module that it is, or is in."""
        names = (EntryName.parse(name) for name in (self.name, self.parent or ""))
        return next((name.module_path for name in names if name.is_module), None)

    @property
    def source(self) -> str | None:
        """`file:line` of the innermost frame that is not the framework's own."""
        frame = Frame.source_among(self.frames)
        return frame.place if frame else None


_SIDES: tuple[tuple[str, Side], ...] = (
    ("input_args", "input"),
    ("input_kwargs", "input"),
    ("input", "input"),
    ("parameters", "parameters"),
    ("output", "output"),
)


def _leaves(side: Side, path: tuple[str, ...], value: Any) -> Iterator[Leaf]:
    if len(path) > MAX_NESTING:
        return
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(side, (*path, str(index)), item)
    elif isinstance(value, dict) and not isinstance(value.get("type"), str):
        for key, item in value.items():
            yield from _leaves(side, (*path, key), item)
    elif value is None or isinstance(value, dict):
        yield Leaf(side, path, value)
    else:
        yield Leaf(side, path, {"type": type(value).__name__, "value": value})
