"""The server behind ``lexframe serve``. It passes questions to a frame, and computes nothing."""
