"""Domain-adaptive object detection: data, one Faster R-CNN, adaptation techniques, training and scoring."""
