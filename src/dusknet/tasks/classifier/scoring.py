"""Scoring a classifier on a project's validation images."""

from collections.abc import Iterator

from dusknet.data.class_labels import ClassifiedImages
from dusknet.metrics.accuracy import Accuracy
from dusknet.tasks.classifier.guessing import Classifier, best
from dusknet.tasks.classifier.views import Views


def running_accuracy(
    classifier: Classifier, data: ClassifiedImages, top: int, views: Views
) -> Iterator[Accuracy]:
    accuracy = Accuracy(min(top, classifier.classes))
    for index, probabilities in classifier.scan(data.images, views):
        guesses = [kind for kind, _ in best(probabilities, top)]
        yield (accuracy := accuracy.plus(guesses, int(data.classes[index])))
