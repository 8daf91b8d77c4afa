"""The backend in plain torch. It is tuned for CPUs, and runs on any device."""
