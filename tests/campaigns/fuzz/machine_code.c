/* The input is a segment of code. More code after it can only add to what is found. */
#include "device/machine_code.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (!anyv_code_may_unmap(data, size) && anyv_code_may_unmap(data, size / 2))
		abort();
	return 0;
}
