"""PaddleNLP's function, on our tuner."""
