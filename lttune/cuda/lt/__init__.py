"""cuBLASLt, through ctypes."""
