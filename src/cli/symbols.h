#pragma once

/* Prints a report of --check to stderr, with the function and line of each frame. */
void anyv_print_report(char *text);
