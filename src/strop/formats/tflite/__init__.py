"""TFLite, and Circle, which is the same FlatBuffer with additions."""
