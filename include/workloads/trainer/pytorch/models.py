"""The PyTorch model of each family."""

from trainer.data.examples import Data
from trainer.options import Options
from trainer.pytorch.classifiers import ImageClassifier
from trainer.pytorch.decoder import Decoder
from trainer.pytorch.gnmt import Gnmt
from trainer.pytorch.launch import own_device
from trainer.pytorch.lstm import BidirectionalLstm
from trainer.pytorch.ncf import Ncf
from trainer.pytorch.task import Task
from trainer.pytorch.transformer_xl import TransformerXl
from trainer.sizes import gnmt_width, xl_width_and_depth


def build_task(options: Options, data: Data) -> Task:
    match options.spec.family:
        case "images":
            return ImageClassifier(options, data)
        case "detection" if options.ssd:
            from trainer.pytorch.ssd import Ssd

            return Ssd(options, options.ssd, data.classes)
        case "detection" if options.model == "maskrcnn":
            from trainer.pytorch.mask_rcnn import MaskRcnn

            return MaskRcnn(options, data)
        case "detection":
            from trainer.pytorch.detectors import Detector  # imports torchvision, which takes seconds

            return Detector(options, data)
        case "ratings":
            return Ncf(data.users, data.items)
        case "sentiment":
            return BidirectionalLstm(data.vocabulary, data.classes)
        case "translation":
            return Gnmt(data.vocabulary, gnmt_width(options.small))
        case "language":
            if options.decoder:
                # A CPU takes several seconds to draw each billion weights.
                with own_device(options.gpus):
                    return Decoder(options.decoder)
            return TransformerXl(data.vocabulary, *xl_width_and_depth(options.small))
