/* The text of a report, as the launcher takes it apart to add source lines. */
#include "cli/symbols.c" // NOLINT(bugprone-suspicious-include)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	FILE *real = stderr;
	char *text = strndup((const char *)data, size), *printed;
	size_t length;

	/* No addr2line may run on what the fuzzer names. */
	setenv("PATH", "/nonexistent", 1);
	stderr = open_memstream(&printed, &length);
	anyv_print_report(text);
	fclose(stderr);
	stderr = real;
	for (size_t i = 0; i < length; i++)
		if (iscntrl((unsigned char)printed[i]) && printed[i] != '\n')
			abort();
	free(printed);
	free(text);
	return 0;
}
