"""Scoring a classifier on a project's validation images."""

from collections.abc import Iterator

from dusknet.data.class_labels import ClassifiedImages
from dusknet.metrics.accuracy import Accuracy
from dusknet.tasks.classifier.guessing import Classifier, take_top_k
from dusknet.tasks.classifier.views import Views


def accumulate_accuracy(
    classifier: Classifier, data: ClassifiedImages, top: int, views: Views
) -> Iterator[Accuracy]:
    accuracy = Accuracy(min(top, classifier.classes))
    for index, probabilities in classifier.scan(data.images, views):
        guesses = [kind for kind, _ in take_top_k(probabilities, top)]
        yield (accuracy := accuracy.plus(guesses, int(data.classes[index])))
