#include "device/machine_code.h"

#include "base/util.h"

#include <sys/syscall.h>

/* How long before a call its number is set; and a constant that is copied there, as in a loop. */
enum { REACH = 64, CONSTANT_REACH = 1024 };
enum { MEMORY = -1, CONSTANT = -2, ARITHMETIC = -3 };

struct instruction {
	size_t length; /* 0 if it is not of a kind that prepares a call */
	int to, from;  /* a register, or one of the above */
	uint32_t constant;
};

static uint32_t word_at(const uint8_t *code)
{
	uint32_t word;

	memcpy(&word, code, sizeof(word));
	return word;
}

#ifdef __x86_64__
static const uint8_t system_call[] = { 0x0f, 0x05 }, function_end[] = { 0xc3 };
enum { NUMBER = 0, FIRST_ARGUMENTS = 1 << 7 | 1 << 6, ALIGNMENT = 1, LONGEST = 12 };

static size_t operand_length(const uint8_t *modrm)
{
	unsigned mode = *modrm >> 6;
	bool has_index = mode != 3 && (*modrm & 7) == 4;

	return 1U + has_index + (mode == 1) +
	       4U * (mode == 2 || (!mode && (modrm[has_index] & 7) == 5));
}

static struct instruction decode(const uint8_t *code)
{
	int rex = (*code & 0xf0) == 0x40 ? *code : 0, opcode = code[!!rex];
	const uint8_t *rest = code + !!rex + 1;
	size_t bare = (size_t)(rest - code), length = bare + operand_length(rest);
	int high = rex & 1 ? 8 : 0, reg = (*rest >> 3 & 7) + (rex & 4 ? 8 : 0);
	int operand = *rest >> 6 == 3 ? (*rest & 7) + high : MEMORY;

	if ((opcode & 0xf8) == 0xb8)
		return (struct instruction){ bare + (rex & 8 ? 8 : 4), (opcode & 7) + high,
					     CONSTANT, word_at(rest) };
	if (opcode == 0x6a && (rest[1] & 0xf8) == 0x58) /* push, and pop */
		return (struct instruction){ bare + 2, rest[1] & 7, CONSTANT, *rest };
	if (opcode == 0xc7)
		return (struct instruction){ length + 4, operand, CONSTANT,
					     word_at(code + length) };
	if (opcode == 0x31 && operand == reg) /* xor */
		return (struct instruction){ length, reg, CONSTANT, 0 };
	if (opcode == 0x89)
		return (struct instruction){ length, operand, reg, 0 };
	if (opcode == 0x8b || opcode == 0x63)
		return (struct instruction){ length, reg, operand, 0 };
	if (opcode == 0x8d || (opcode & 0xc7) == 0x03)
		return (struct instruction){ length, reg, ARITHMETIC, 0 };
	if (opcode == 0x81 || opcode == 0x83 || opcode == 0xc1)
		return (struct instruction){ length + (opcode == 0x81 ? 4 : 1), operand, ARITHMETIC,
					     0 };
	return (struct instruction){ (opcode & 0xc7) == 0x01 ? length : 0, operand, ARITHMETIC, 0 };
}
#else
static const uint8_t system_call[] = { 0x01, 0, 0, 0xd4 }, function_end[] = { 0xc0, 3, 0x5f, 0xd6 };
enum { NUMBER = 8, FIRST_ARGUMENTS = 1 << 0 | 1 << 1, ALIGNMENT = 4, LONGEST = 4 };

static struct instruction decode(const uint8_t *code)
{
	uint32_t word = word_at(code);
	int to = word & 31;

	if ((word & 0x7fe00000) == 0x52800000) /* movz */
		return (struct instruction){ 4, to, CONSTANT, word >> 5 & 0xffff };
	if ((word & 0x7fe0ffe0) == 0x2a0003e0) /* mov */
		return (struct instruction){ 4, to, word >> 16 & 31, 0 };
	if ((word & 0xfffffc00) == 0x93407c00) /* sxtw */
		return (struct instruction){ 4, to, word >> 5 & 31, 0 };
	if ((word & 0x0e000000) == 0x08000000) /* a load, or a store */
		return (struct instruction){ 4, word & 0xc00000 ? to : MEMORY, MEMORY, 0 };
	return (struct instruction){ (word & 0x1c000000) == 0x14000000 ? 0 : 4, to, ARITHMETIC, 0 };
}
#endif

static struct instruction decode_before(const uint8_t *code, const uint8_t *end)
{
	uint8_t bytes[LONGEST] = { 0 };

	return decode(memcpy(bytes, code, ANYV_MIN(sizeof(bytes), (size_t)(end - code))));
}

static bool takes_memory(uint32_t number)
{
	return number == SYS_munmap || number == SYS_mremap || number == SYS_mmap ||
	       number == SYS_mprotect || number == SYS_pkey_mprotect || number == SYS_madvise ||
	       number == SYS_shmdt;
}

/* What sets the number, if whole instructions lead from `at` to the call. */
static struct instruction follow(const uint8_t *at, const uint8_t *call, unsigned *moved_to)
{
	struct instruction next, last = { 0 };

	for (; at < call && (next = decode_before(at, call)).length; at += next.length) {
		*moved_to |= next.to == MEMORY || next.from == ARITHMETIC ? 0 : 1U << next.to;
		if (next.to == NUMBER)
			last = next;
	}
	return at == call ? last : (struct instruction){ 0 };
}

static bool is_harmless_constant(int reg, const uint8_t *code, const uint8_t *call)
{
	if (reg == MEMORY || 1U << reg & FIRST_ARGUMENTS)
		return false;
	for (const uint8_t *at = call; at > call - ANYV_MIN(call - code, CONSTANT_REACH);) {
		struct instruction load = decode_before(at -= ALIGNMENT, call);

		if (load.length && load.to == reg && load.from == CONSTANT)
			return !takes_memory(load.constant);
	}
	return false;
}

/* The call's bytes also occur inside other instructions, and in data. So an unknown number counts
 * only if an address and a length are prepared too, or the function ends there. */
static bool call_may_unmap(const uint8_t *code, const uint8_t *call, const uint8_t *end)
{
	const uint8_t *after = call + sizeof(system_call);
	bool is_last = (size_t)(end - after) >= sizeof(function_end) &&
		       !memcmp(after, function_end, sizeof(function_end));

	/* Reading that begins in mid-instruction soon falls into step. */
	for (const uint8_t *at = call - ANYV_MIN(call - code, REACH); at < call; at += ALIGNMENT) {
		unsigned moved_to = 0;
		struct instruction load = follow(at, call, &moved_to);

		if (!load.length)
			continue;
		if (load.from == CONSTANT)
			return takes_memory(load.constant);
		return load.from != ARITHMETIC &&
		       (is_last || ((moved_to & FIRST_ARGUMENTS) == FIRST_ARGUMENTS &&
				    !is_harmless_constant(load.from, code, call)));
	}
	return false;
}

bool anyv_code_may_unmap(const uint8_t *code, size_t length)
{
	const size_t before = sizeof(system_call) - 1;
	const uint8_t *end = code + length;

	/* Its last byte is the rarest, and memmem() is several times slower. */
	for (const uint8_t *at = code + ANYV_MIN(before, length);
	     (at = memchr(at, system_call[before], (size_t)(end - at))); at++)
		if (!memcmp(at - before, system_call, before) &&
		    (at - before - code) % ALIGNMENT == 0 && call_may_unmap(code, at - before, end))
			return true;
	return false;
}
