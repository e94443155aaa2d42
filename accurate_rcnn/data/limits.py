"""Input beyond these limits is rejected before it costs time or memory. See docs/data.md."""

MAX_PIXELS = 170_000_000
MAX_ASPECT_RATIO = 250  # beyond this, resizing shrinks the short side to 0 pixels
MAX_IMAGE_BYTES = 2**30
MAX_OBJECTS_PER_IMAGE = 100_000
MAX_LABEL_FILE_BYTES = 64 * 2**20  # XML, YOLO labels, lists and class names
MAX_LABELME_FILE_BYTES = 256 * 2**20  # these embed their image
MAX_LIST_FILE_BYTES = 512 * 2**20  # CSV and CVAT files, which list many images
MAX_DIRECTORY_DEPTH = 32
