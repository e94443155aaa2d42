"""The types of problem that reading and checking a data set can report."""

from enum import StrEnum


class ProblemType(StrEnum):
    """The values are stored as `kind` in `check --json` and check.json, so they must not change."""

    # The image is skipped.
    AMBIGUOUS_IMAGE_NAME = "ambiguous image name"
    MISSING_IMAGE = "missing image"
    UNREADABLE_IMAGE = "unreadable image"
    BAD_ANNOTATION = "bad annotation"
    SIZE_MISMATCH = "size contradicts the image"
    NORMALIZED_COORDINATES = "coordinates from 0 to 1"
    BOX_MASK_MISMATCH = "box contradicts its mask"
    CONFLICTING_LABELS = "conflicting labels"
    UNLABELLED_IMAGE = "image without labels"
    IN_NO_SPLIT = "in no split"

    # One annotation is skipped or corrected.
    EMPTY_BOX = "box with no area"
    BOX_OUTSIDE_IMAGE = "box outside the image"
    BOX_PARTLY_OUTSIDE_IMAGE = "box partly outside the image"
    DUPLICATE_ANNOTATION = "duplicate annotation"
    ANNOTATION_WITHOUT_IMAGE = "annotation without an image"
    AREA_MISMATCH = "area contradicts its box"

    # Other problems of one image.
    TAKEN_AS_BACKGROUND = "taken as background"
    PARTLY_READ_IMAGE = "partly read image"
    ROTATED_BY_EXIF = "rotated by EXIF"
    LABELLED_TWICE = "labelled twice"
    LISTED_BUT_NOT_FOUND = "listed but not found"
    IMAGE_IN_TWO_SPLITS = "same image in two splits"
    MODEL_LABELLED = "model-labelled image"
    CHANGED_SINCE_START = "changed since the run started"

    # Problems of a file, the classes or the splits.
    UNREAD_FILE = "unread file"
    DETECTIONS_BESIDE_LABELS = "detections beside labels"
    DIRECTORY_SUBSTITUTED = "directory substituted"
    POLYGONS_OR_KEYPOINTS = "polygons or keypoints"
    NO_CLASS_NAMES = "no class names"
    DUPLICATE_CLASS_NAME = "ids with one class name"
    SIMILAR_CLASS_NAMES = "similar class names"
    NUMBERED_CLASS_NAMES = "numbered class names"
    CLASS_MISSING_FROM_SPLIT = "class missing from a split"
    CLIP_IN_TWO_SPLITS = "same clip in two splits"
    NO_TRAINING_SPLIT = "no training split"
    UNREAD_FIELD = "unread field"
    AMBIGUOUS_FIELD = "ambiguous field"
    AMBIGUOUS_SPLIT_NAME = "ambiguous split name"
    MOSTLY_EMPTY_TASK = "mostly empty task"


# The problems that `require_usable` lists as causes when a split has too many skipped images.
SKIPPED_DATA_TYPES = frozenset(
    {
        ProblemType.AMBIGUOUS_IMAGE_NAME,
        ProblemType.MISSING_IMAGE,
        ProblemType.UNREADABLE_IMAGE,
        ProblemType.BAD_ANNOTATION,
        ProblemType.SIZE_MISMATCH,
        ProblemType.NORMALIZED_COORDINATES,
        ProblemType.BOX_MASK_MISMATCH,
        ProblemType.CONFLICTING_LABELS,
        ProblemType.UNLABELLED_IMAGE,
        ProblemType.IN_NO_SPLIT,
    }
)
