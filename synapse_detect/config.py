"""Every setting of every stage. Lengths are in nanometres, brightness in standard deviations."""

import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from synapse_detect.errors import InputError

# Beyond these lie a wrong unit, or work that does not end or fit in memory. The first pattern that matches
# holds, and 0 is left to each field. They are no part of the fields, so that any stored model still opens.
PLAUSIBLE = {
    "*.nm_per_px": (1, 100),
    "normalise.blank_run_nm": (50, 1_000_000),
    "keypoints.first_sigma_nm": (1, 200),
    "converge.radius_nm": (1, 1000),
    "cluster.distance_nm": (1, 1000),
    "*blocks.side_nm": (1000, 50_000),
    "*_nm": (1, 5000),
    "*.encoder.steps": (1, 100_000),
    "*.voter.steps": (1, 100_000),
    "*steps": (1, 1000),
    "*.seed": (0, 2**32 - 1),
}

ROOMY_SPACING_NM = 420.0


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class TissueSettings(Frozen):
    empty: bool = Field(True, description="Leave out resin, vessels, cracks, folds and grid bars")
    graphics: bool = Field(True, description="Leave out data bars, scale bars and text")


class NormaliseSettings(Frozen):
    nm_per_px: float = Field(9.0, gt=0, description="The working scale")
    lighting: Literal["local", "plane"] = Field(
        "local", description="How brightness and contrast may vary; plane also ignores the next two"
    )
    greys: tuple[()] | tuple[float, float, float] | None = Field(
        None, description="Black, edge and white of neuropil; unset, the training tissue's; `[]`, any"
    )
    spectrum: tuple[float, ...] | None = Field(
        None, description="Log power in bands of wavelength; unset, the training tissue's; `[]`, any"
    )
    ridges: float | None = Field(
        None, description="Above 0 where lines are dark; unset, the training tissue's; 0 never inverts"
    )
    skew: float | None = Field(None, description="Of the grey values, in models of format 1; unset, any")
    blank_run_nm: float = Field(1000.0, gt=0, description="A straight run of one value this long is padding")


class SmoothSettings(Frozen):
    nm_per_px: float = Field(18.0, gt=0, description="The scale at which candidates are sought")
    conductance: Literal["rational", "exponential"] = Field("rational", description="How flow falls at edges")
    steps: int = Field(3, ge=0, description="Diffusion steps")
    edge_contrast: float = Field(0.5, gt=0, description="The step between pixels that counts as an edge")
    rate: float = Field(0.2, gt=0, le=0.25, description="Time per step; above 0.25 it is unstable")


class KeypointSettings(Frozen):
    first_sigma_nm: float = Field(14.0, gt=0, description="Blur of the finest level")
    octaves: int = Field(2, ge=1, le=8, description="Doublings of the blur")
    levels_per_octave: int = Field(3, ge=1, le=8, description="Levels searched in each octave")
    min_contrast: float = Field(0.06, gt=0, description="Least response, summed over an octave")
    max_edge_ratio: float = Field(100.0, ge=1, description="Largest ratio of curvatures; clefts are long")


class FilterSettings(Frozen):
    mark_quantile: float = Field(0.95, ge=0, le=1, description="The share of marks that sets the cut-off")
    margin: float = Field(1.0, description="How much brighter than those marks a keypoint may be")
    lowest_cut_off: float = Field(-0.5, description="Keeps some background where only synapses are very dark")


class ConvergeSettings(Frozen):
    towards: Literal["auto", "dark", "pale"] = Field(
        "auto", description="What attracts points; auto is dark, unless that misses the marks"
    )
    weights: Literal["gaussian", "uniform"] = Field("gaussian", description="Weights within the disk")
    radius_nm: float = Field(140.0, gt=0, description="Radius of the disk")
    max_steps: int = Field(12, ge=0, description="Most moves of one point")
    max_travel_nm: float = Field(250.0, ge=0, description="Farthest that a keypoint may move")
    max_mark_travel_nm: float = Field(100.0, ge=0, description="Farthest that a mark may move")


class ClusterSettings(Frozen):
    method: Literal["complete", "farthest-point", "mean", "weighted-mean"] = Field(
        "complete", description="How points become candidates"
    )
    distance_nm: float = Field(157.5, gt=0, description="The separation, or the limit on merging")
    seed: int = Field(0, ge=0, description="Picks the first centre of farthest-point clustering")


class LabelSettings(Frozen):
    synapse_within_nm: float = Field(110.0, ge=0, description="Candidates this near a mark are synapses")
    background_beyond_nm: float = Field(
        250.0, ge=0, description="Candidates this far from all are background"
    )
    dirt: bool = Field(True, description="Add drawn dirt and myelin to the background")
    doubt_unmarked: bool = Field(True, description="Leave out background that may be an unmarked synapse")


class EncoderSettings(Frozen):
    patch_px: int = Field(24, ge=16, le=128, description="Side of the patch")
    nm_per_px: float = Field(18.0, gt=0, description="Scale of the patch")
    width: int = Field(16, ge=1, le=256, description="Channels of the first convolution; the rest have twice")
    depth: int = Field(3, ge=2, le=8, description="Convolutions")
    steps: int = Field(900, ge=1, description="Training steps of 64 patches")
    views: int = Field(4, ge=1, le=4, description="Half turns and mirrors that are averaged")


class FirstPassSettings(Frozen):
    enabled: bool = Field(True, description="Without it, every candidate gets the full features")
    encoder: EncoderSettings = EncoderSettings()
    mark_recall: float = Field(0.8, gt=0, le=1, description="The share of training marks to find")
    passed: float = Field(6.0, ge=1, description="Candidates passed on, per candidate needed to find them")
    described: float = Field(2.0, ge=0, description="The same for a look by the feature network")
    same_within_nm: float = Field(100.0, ge=0, description="Of candidates that point here, one is passed")
    weight: float = Field(0.7, ge=0, description="Spread of its score among the features, which have 1.4")
    recentre: bool = Field(True, description="Move each detection to where the encoder expects the mark")


class FeatureSettings(Frozen):
    kind: Literal["pretrained", "learned", "disk"] = Field("pretrained", description="What describes a patch")
    views: int = Field(2, ge=1, le=8, description="Pretrained: views at detection; examples always have 8")
    slim: bool = Field(True, description="Pretrained: detect with a narrower copy, fitted to the tissue")
    patch_px: int = Field(41, ge=17, le=257, description="Pretrained: side of the patch")
    nm_per_px: float = Field(8.0, gt=0, description="Pretrained: scale of the patch")
    trim: bool = Field(True, description="Pretrained: drop the outer cells halfway through each stage")
    pooling_px: float = Field(5.0, gt=0, description="Pretrained: sigma of the pooling around the centre")
    encoder: EncoderSettings = EncoderSettings(patch_px=32, nm_per_px=14.0, width=32, depth=4)
    disk_nm: float = Field(315.0, gt=0, description="Disk: its diameter")
    disk_px: int = Field(35, ge=3, le=129, description="Disk: pixels across")
    rotations: int = Field(8, ge=1, le=36, description="Disk: rotations at which examples are stored")
    components: int = Field(31, ge=1, description="Principal components beside the discriminant")
    regularisation: float = Field(50.0, gt=0, description="Penalty on the discriminant: 1 / C")


class ClassifySettings(Frozen):
    k: int = Field(9, ge=1, le=1024, description="Nearest neighbours")
    rule: Literal["distance", "vote"] = Field("distance", description="How neighbours become a score")
    pool_per_synapse: float = Field(3.0, gt=0, description="Background described per synapse example")
    kept_per_synapse: float = Field(2.0, gt=0, description="Background kept per synapse example, by k-means")


class SelectSettings(Frozen):
    same_within_nm: float = Field(50.0, ge=0, description="A weaker candidate this near is the same profile")
    distinct_beyond_nm: float = Field(300.0, gt=0, description="One this far keeps its whole score")
    agreement_weight: float = Field(
        0.5, ge=0, lt=1, description="Share of the score from neighbouring layers"
    )
    agreement_depth_nm: float = Field(50.0, gt=0, description="How far above and below those layers lie")
    agreement_radius_nm: float = Field(170.0, gt=0, description="How far a profile may shift between them")


class BlockSettings(Frozen):
    side_nm: float = Field(12000.0, ge=1000, description="Largest side of a block")
    margin_nm: float = Field(450.0, ge=0, description="Context around a block")


CubeSide = Annotated[int, Field(ge=12, le=64, multiple_of=4)]
CubeStep = Annotated[float, Field(ge=1, le=100)]


class VoterSettings(Frozen):
    cube_px: tuple[Annotated[int, Field(ge=6, le=64, multiple_of=2)], CubeSide, CubeSide] = Field(
        (10, 20, 16), description="Sides of the cube: along the cleft, across it, and along it in the section"
    )
    nm_per_px: tuple[CubeStep, CubeStep, CubeStep] = Field((30.0, 20.0, 24.0), description="Its scales")
    width: int = Field(16, ge=1, le=256, description="Channels of the first convolution; the rest have twice")
    steps: int = Field(1600, ge=1, description="Training steps of 32 cubes")
    views: int = Field(4, ge=1, le=8, description="Mirrors that are averaged")


class WholeSettings(Frozen):
    """For one mark on each synapse. These take the place of their namesakes, and measure in 3D."""

    search_nm: float = Field(65.0, gt=0, description="Most depth between the layers that are searched")
    synapse_within_nm: float = Field(150.0, ge=0, description="Candidates this near a mark are synapses")
    background_beyond_nm: float = Field(
        350.0, ge=0, description="Candidates this far from all, and off their clefts, are background"
    )
    passed_share: float = Field(0.2, gt=0, le=1, description="Of the candidates, what the first pass passes")
    voter: VoterSettings = VoterSettings()
    least_votes: float = Field(0.12, gt=0, description="A site with fewer is dropped")
    feature_layers: int = Field(5, ge=1, le=15, description="Layers over which features are averaged")
    slim: bool = Field(False, description="Detect with the slim network, which costs accuracy here")
    feature_step_nm: float = Field(30.0, gt=0, description="Depth between them")
    spacing_nm: float | None = Field(
        None, gt=0, description="A quarter of the synapses have a neighbour this near; unset, as in the marks"
    )
    same_within_nm: float = Field(150.0, ge=0, description="A weaker synapse this near is the same one")
    distinct_beyond_nm: float = Field(420.0, gt=0, description="One this far keeps its score; less in crowds")
    blocks: BlockSettings = BlockSettings(side_nm=6500.0, margin_nm=600.0)
    block_depth_nm: float = Field(4000.0, ge=500, description="Largest depth of a block")
    threshold_folds: int = Field(3, ge=2, le=20, description="Folds on which the threshold is tuned")

    @property
    def crowding(self) -> float:
        """What shortens the reach of joining and fading, where synapses lie closer than in mammals."""
        return min(max((self.spacing_nm or ROOMY_SPACING_NM) / ROOMY_SPACING_NM, 0.5), 1)


class Settings(Frozen):
    marking: Literal["profiles", "synapses"] | None = Field(
        None, description="What one mark stands for; unset, it is recognised from the marks"
    )
    tissue: TissueSettings = TissueSettings()
    normalise: NormaliseSettings = NormaliseSettings()
    smooth: SmoothSettings = SmoothSettings()
    keypoints: KeypointSettings = KeypointSettings()
    filter: FilterSettings = FilterSettings()
    converge: ConvergeSettings = ConvergeSettings()
    cluster: ClusterSettings = ClusterSettings()
    label: LabelSettings = LabelSettings()
    first_pass: FirstPassSettings = FirstPassSettings()
    features: FeatureSettings = FeatureSettings()
    classify: ClassifySettings = ClassifySettings()
    select: SelectSettings = SelectSettings()
    blocks: BlockSettings = BlockSettings()
    whole: WholeSettings = WholeSettings()
    measure: bool = Field(True, description="Give outlines, sizes, types and partners")
    threshold: float | None = Field(None, ge=0, le=1, description="Least accepted score; unset, it is tuned")
    threshold_folds: int = Field(5, ge=2, le=20, description="Folds on which the threshold is tuned")
    seed: int = Field(0, ge=0, lt=2**32, description="Seeds all training")

    @property
    def is_whole(self) -> bool:
        """Whether whole synapses are the unit, and not profiles."""
        return self.marking == "synapses"

    @property
    def grid(self) -> BlockSettings:
        return self.whole.blocks if self.is_whole else self.blocks

    def changed(self, changes: dict[str, Any], source: str = "settings") -> "Settings":
        """A copy with nested `changes`, as in `{"classify": {"k": 5}}`. None leaves a value as it is."""
        try:
            settings = Settings.model_validate(_merge(self.model_dump(), changes))
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(map(str, problem["loc"]))
            cause = "no such setting" if problem["type"] == "extra_forbidden" else problem["msg"].lower()
            raise InputError(f"{source}: {name}: {cause}; see docs/settings.md") from None
        for name, value in _flat(settings.model_dump()):
            span = next((span for pattern, span in PLAUSIBLE.items() if fnmatchcase(name, pattern)), None)
            if span and value and not isinstance(value, tuple) and not span[0] <= value <= span[1]:
                raise InputError(
                    f"{source}: {name} is {value}, which is implausible; give {span[0]:,} to {span[1]:,}"
                )
        return settings

    def for_retraining(self) -> "Settings":
        """For a model that lacks its given settings: without what it measured, or kept from format 1."""
        normalise = NormaliseSettings(
            nm_per_px=self.normalise.nm_per_px, blank_run_nm=self.normalise.blank_run_nm
        )
        whole = self.whole.model_copy(update={"spacing_nm": None})
        fresh = self.model_copy(update={"normalise": normalise, "tissue": TissueSettings(), "whole": whole})
        is_format_1 = self.normalise.lighting == "plane"
        return fresh.changed({"label": {"dirt": self.first_pass.enabled if is_format_1 else None}})

    def changed_by_file(self, path: str | Path) -> "Settings":
        try:
            changes = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"{path}: not readable as TOML ({error}); see docs/settings.md") from None
        return self.changed(changes, str(path))

    @staticmethod
    def preset(name: str) -> "Settings":
        if name not in PRESETS:
            raise InputError(f"there is no preset {name!r}; choose one of {', '.join(PRESETS)}")
        return Settings().changed(PRESETS[name])


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _merge(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, change in changes.items():
        if isinstance(change, dict) and isinstance(values.get(name), dict):
            merged[name] = _merge(values[name], change)
        elif change is not None:
            merged[name] = change
    return merged


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "fast": {
        "first_pass": {"passed": 4, "described": 0},
        "whole": {
            "passed_share": 0.12,
            "voter": {"views": 2},
            "least_votes": 0.4,
            "feature_layers": 3,
            "slim": True,
        },
    },
    "accurate": {"first_pass": {"described": 6}, "features": {"views": 8, "slim": False}},
    "classic": {
        "marking": "profiles",
        "smooth": {"nm_per_px": 9},
        "converge": {"towards": "dark"},
        "cluster": {"method": "farthest-point"},
        "label": {
            "synapse_within_nm": 405,
            "background_beyond_nm": 405,
            "doubt_unmarked": False,
            "dirt": False,
        },
        "first_pass": {"enabled": False},
        "features": {"kind": "disk", "rotations": 4},
        "classify": {"k": 5, "rule": "vote", "pool_per_synapse": 50, "kept_per_synapse": 50},
        "select": {"agreement_weight": 0, "same_within_nm": 350, "distinct_beyond_nm": 350},
        "threshold": 0.5,
    },
}
