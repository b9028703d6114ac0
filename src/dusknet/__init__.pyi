from .api.detections import Classification as Classification
from .api.detections import Classifications as Classifications
from .api.detections import Detection as Detection
from .api.detections import Detections as Detections
from .api.evaluate import ClassifierReport as ClassifierReport
from .api.evaluate import DetectorReport as DetectorReport
from .api.model import Model as Model
from .api.model import load as load
from .api.predict import PredictReport as PredictReport
from .api.train import Trainer as Trainer
from .api.train import train as train
from .errors import DusknetError as DusknetError
from .formats.video import VideoWriter as VideoWriter
from .model.network import Network as Network

__version__: str
