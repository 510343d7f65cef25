from .batch.run import detect_to_folder as detect_to_folder
from .config import Settings as Settings
from .detector import Detector as Detector
from .doctor import diagnose as diagnose
from .errors import InputError as InputError
from .evaluation.compare import score_detections as score_detections
from .evaluation.cross_validation import cross_validate as cross_validate
from .evaluation.cross_validation import evaluate as evaluate
from .io.describe import describe as describe
from .io.images import open_images as open_images
from .io.marks import read_marks as read_marks
from .io.options import ImageOptions as ImageOptions
from .io.options import MarkOptions as MarkOptions
from .io.segmentation import edge_list as edge_list
from .quickstart.demo import run_demo as run_demo
from .quickstart.practice import write_practice_study as write_practice_study
from .quickstart.practice import write_practice_volume as write_practice_volume
from .quickstart.sample import download_sample as download_sample
from .report.folder import write_report as write_report
from .review import Place as Place
from .review import Review as Review
from .stages.chain import Stages as Stages
from .study.audit import Audit as Audit
from .study.estimates import estimate as estimate
from .study.report import write_study_report as write_study_report

__version__: str
