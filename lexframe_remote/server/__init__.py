"""The server of the live page. It passes questions to a frame, and computes nothing."""
