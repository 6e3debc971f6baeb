"""A layer with the dtype, layouts and passes that a job gave it. Imports no torch."""

from dataclasses import dataclass, fields, replace

from faltung.workloads.layer import Ints, Layer, sizes_text
from faltung.workloads.layouts import FIRST, LAST, Layout

DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
PASS_NAMES = ("forward", "dgrad", "wgrad")
_LONGEST_SPAN = 2**56


@dataclass(frozen=True)
class RecordedLayer(Layer):
    """The fields are the CSV's further columns. What is None or empty is left to the command's options."""

    dtype: str | None = None
    tf32: bool | None = None
    passes: tuple[str, ...] = ()
    input_layout: Layout | None = None
    weight_layout: Layout | None = None
    output_layout: Layout | None = None  # also that of the input's and the weight's gradient
    gradient_layout: Layout | None = None  # of the output's gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_layout not in (None, Layout(FIRST), Layout(LAST)):
            raise ValueError(f"output_layout must be {FIRST} or {LAST}, not {self.output_layout}")
        for column, shape in self._shapes.items():
            strides = layout.strides(shape) if (layout := getattr(self, column)) else None
            if strides is None or isinstance(layout.order, str):
                continue
            if len(strides) != len(shape) or min(strides) < 0:
                raise ValueError(
                    f"{column} needs a stride of 0 or more for each axis of {sizes_text(shape)}, not {layout}"
                )
            if sum((size - 1) * step for size, step in zip(shape, strides, strict=True)) > _LONGEST_SPAN:
                raise ValueError(f"{column} is {layout}, which reaches further than any memory")

    @property
    def _shapes(self) -> dict[str, Ints]:
        return {
            "input_layout": self.input_shape,
            "weight_layout": self.weight_shape,
            "gradient_layout": self.output_shape,
        }

    @property
    def layouts(self) -> dict[str, Layout]:
        """Those that are known, by column."""
        return {column: layout for column in LAYOUT_COLUMNS if (layout := getattr(self, column))}

    def without_layouts(self) -> "RecordedLayer":
        return replace(self, input_layout=None, weight_layout=None, output_layout=None, gradient_layout=None)

    def resized(self, batch: int, size: Ints) -> "RecordedLayer":
        made = replace(self.without_layouts(), batch=batch, size=size)
        layouts = {
            column: layout.resized(self._shapes[column], made._shapes[column])
            for column, layout in self.layouts.items()
            if column in self._shapes
        }
        return replace(made, output_layout=self.output_layout, **layouts)  # type: ignore[arg-type]

    def describe(self) -> str:
        """Results are filed under this text, so it has all that makes another problem of the layer."""
        parts = [super().describe(), self.dtype, {True: "TF32", False: "no TF32", None: None}[self.tf32]]
        names = {column.removesuffix("_layout"): str(layout) for column, layout in self.layouts.items()}
        if usual := names.get("output"):
            parts.append(usual)
        parts += [f"{tensor} {name}" for tensor, name in names.items() if name != usual]
        return ", ".join(filter(None, parts))


RECORD_COLUMNS = tuple(field.name for field in fields(RecordedLayer))[len(fields(Layer)) :]
LAYOUT_COLUMNS = tuple(column for column in RECORD_COLUMNS if column.endswith("_layout"))
