"""Size limits for input files, set far above any real use. docs/files.md lists them."""

CFG_BYTES = 4 << 20
LAYERS = 10_000
WEIGHTS = 2**31  # The number of weights in a whole network.
LAYER_OUTPUTS = 2**31  # The number of values that one layer outputs for one image.
CHANNELS = 2**24
ANCHORS = 1_000
IMAGE_PIXELS = 170_000_000
BOXES = 100_000  # The number of labelled boxes in one image.
LABEL_BYTES = 16 << 20
ANNOTATION_BYTES = 2 << 30  # A JSON, XML or CSV file of labels.
CLASSES = 2**20  # Class numbers in labels are below this.
