"""What can be trained. Each task gives the one loop its batches, its loss and its evaluation."""
