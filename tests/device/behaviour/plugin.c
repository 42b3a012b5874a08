/* A library with a buffer of its own, for a program to unload. */
__attribute__((visibility("default"))) char plugin_buffer[64 << 10];
