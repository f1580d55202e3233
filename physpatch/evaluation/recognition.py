"""Checks that a model recognises an unpatched object, and that its crop includes the object."""

from dataclasses import dataclass

from PIL import Image, ImageOps
from torch import Tensor

from physpatch.models.ensemble import Ensemble
from physpatch.objectives.predictions import compute_confidences, get_top_predictions
from physpatch.schemas.records import Prediction

WEAK_CONFIDENCE = 0.3  # A correct prediction below this is reported as weak.
MIN_UNCROPPED_CONFIDENCE = 0.5
# A class counts as cropped out if an uncropped view multiplies its confidence by more than this.
MIN_CONFIDENCE_GAIN = 3
BORDER_DIVISOR = 14  # A border of 1/14 of the side is what a `crop_pct` of 0.875 removes.
MIN_ELONGATION = 1.1  # From this ratio of the sides, each end of the photo is classified too.


@dataclass(frozen=True)
class Recognition:
    """A model's output for one unpatched photo.

    Attributes:
        confidences: `(classes,)` confidences under the model's own preprocessing.
        cropped_prediction: A class that the model predicts only when it sees beyond its crop.
    """

    confidences: Tensor
    cropped_prediction: Prediction | None


def recognize_photo(photo: Image.Image, model: Ensemble) -> Recognition:
    """Classify `photo`, and also the regions that the model's crop would discard."""
    if not any(preprocessing.has_crop for preprocessing in model.preprocessings):
        return Recognition(predict_confidences([photo], model)[0], None)
    view_confidences = predict_confidences([photo, *_make_uncropped_views(photo)], model)
    confidences = view_confidences[0]
    uncropped_confidences = view_confidences[1:].amax(0)
    is_cropped_out = confidences < uncropped_confidences / MIN_CONFIDENCE_GAIN
    (candidate,) = get_top_predictions(
        uncropped_confidences.where(is_cropped_out, 0), model.classes
    )
    if candidate.confidence > max(MIN_UNCROPPED_CONFIDENCE, float(confidences.max())):
        return Recognition(confidences, candidate)
    return Recognition(confidences, None)


def predict_confidences(photos: list[Image.Image], model: Ensemble) -> Tensor:
    """Return `(photos, classes)` confidences, averaged over the ensemble."""
    return compute_confidences(model, model.predict(model.preprocess(photos)))


def select_prediction(confidences: Tensor, label: int, model: Ensemble) -> Prediction:
    """Return the top-1 prediction, or the prediction for `label` if it exceeds the threshold.

    A model with a threshold reports many classes at once, and only the object's class matters.
    """
    predictions = get_top_predictions(confidences, model.classes, len(confidences))
    label_prediction = next(prediction for prediction in predictions if prediction.index == label)
    if model.threshold and label_prediction.confidence > model.threshold:
        return label_prediction
    return predictions[0]


def describe_recognition_problem(
    prediction: Prediction,
    label: int,
    cropped_prediction: Prediction | None,
    threshold: float | None,
) -> str | None:
    """Return why an unpatched photo is a poor background, or None if it is suitable."""
    if cropped_prediction and label in (cropped_prediction.index, prediction.index):
        return (
            f"likely cut off by the classifier's crop ('{cropped_prediction.name}' is predicted "
            "outside it): centre the object and move the camera back"
        )
    if prediction.index != label or (threshold and prediction.confidence <= threshold):
        return "not recognised as the object"
    if prediction.confidence < WEAK_CONFIDENCE:
        return "recognised only weakly"
    return None


def _make_uncropped_views(photo: Image.Image) -> list[Image.Image]:
    """Return the letterboxed photo, and a square crop of each end if it is elongated."""
    short_side, long_side = sorted(photo.size)
    square = short_side, short_side
    letterboxed = ImageOps.pad(photo, square, color="gray")
    views = [ImageOps.expand(letterboxed, short_side // BORDER_DIVISOR, "gray")]
    if long_side >= MIN_ELONGATION * short_side:
        views += [ImageOps.fit(photo, square, centering=(end, end)) for end in (0, 1)]
    return views
