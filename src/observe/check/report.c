/* Stacks, and the text of a report. */
#include "base/hash.h"
#include "base/settings.h"
#include "observe/check/shadow.h"

#include <execinfo.h>
#include <link.h>
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int compare_stacks(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(struct anyv_stack));
}

const struct anyv_stack *anyv_stack_intern(const struct anyv_stack *stack)
{
	struct anyv_stack *copy, **found = tfind(stack, &anyv_checker()->stacks, compare_stacks);

	if (found)
		return *found;
	copy = malloc(sizeof(*copy));
	if (copy)
		tsearch(memcpy(copy, stack, sizeof(*copy)), &anyv_checker()->stacks,
			compare_stacks);
	return copy;
}

const struct anyv_stack *anyv_stack_here(void)
{
	struct anyv_stack here;

	memset(&here, 0, sizeof(here));
	here.call = anyv_current_call();
	here.depth = backtrace(here.frames, ANYV_COUNT(here.frames));
	return anyv_stack_intern(&here);
}

struct anyv_clue anyv_clue_noticed(void)
{
	return (struct anyv_clue){ "noticed", anyv_current_call() ? anyv_stack_here() : NULL };
}

const char *anyv_queue_name(const struct anyv_shadow *queue)
{
	static char name[16];

	if (queue->kind == ANYV_OBJECT_SRQ)
		return "an SRQ";
	snprintf(name, sizeof(name), "QP %#08x", queue->number);
	return name;
}

/* dladdr() would take the loader's main lock, under which a constructor may be calling us. */
static int find_module(struct dl_phdr_info *module, size_t size, void *argument)
{
	struct anyv_place *place = argument;

	(void)size;
	for (const ElfW(Phdr) *segment = module->dlpi_phdr;
	     segment < module->dlpi_phdr + module->dlpi_phnum; segment++) {
		if (segment->p_type == PT_LOAD &&
		    place->address - module->dlpi_addr - segment->p_vaddr < segment->p_memsz) {
			place->address -= module->dlpi_addr;
			place->module = module->dlpi_name;
			return 1;
		}
	}
	return 0;
}

struct anyv_place anyv_place_of(const void *frame)
{
	/* A return address may belong to the line after the call. */
	struct anyv_place place = { (uintptr_t)frame - 1, "?", false };

	dl_iterate_phdr(find_module, &place);
	place.is_ours = strstr(place.module, "/libibverbs.so") ||
			strstr(place.module, "/librdmacm.so") ||
			strstr(place.module, "/libanyverbs-view.so");
	return place;
}

static void print_stack(FILE *out, const struct anyv_stack *stack)
{
	static char program[PATH_MAX]; /* under the checker's lock */
	bool seen_ours = false;
	int number = 0;

	if (!program[0] && readlink("/proc/self/exe", program, sizeof(program) - 1) < 0)
		program[0] = '?';
	for (int i = 0; i < stack->depth; i++) {
		struct anyv_place place = anyv_place_of(stack->frames[i]);

		seen_ours |= place.is_ours;
		if (!number && (place.is_ours || !seen_ours))
			continue;
		fprintf(out, "    #%d ", number++);
		for (const char *c = place.module[0] ? place.module : program; *c; c++)
			fputc((unsigned char)*c < ' ' || *c == 0x7f ? '?' : *c, out);
		fprintf(out, "+%#zx\n", (size_t)place.address);
	}
}

static int compare_words(const void *a, const void *b)
{
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

static bool is_new(const struct anyv_finding *finding)
{
	char identity[64];
	int length = snprintf(identity, sizeof(identity), "%d %s %p", finding->is_error,
			      finding->name, (const void *)finding->clues[0].stack);
	const void *key = anyv_pointer(anyv_hash(ANYV_HASH_START, identity, (size_t)length));

	if (tfind(key, &anyv_checker()->reported, compare_words))
		return false;
	tsearch(key, &anyv_checker()->reported, compare_words);
	return true;
}

void anyv_report(const struct anyv_finding *finding, const char *format, ...)
{
	static char text[ANYV_NOTE_TEXT_SIZE]; /* under the checker's lock */
	struct anyv_note note = { .text = text };
	va_list arguments;
	bool is_error;
	FILE *out;

	if (!anyv_checking || !is_new(finding) ||
	    anyv_finding_is_listed(finding, anyv_settings()->check_ignore))
		return;
	is_error =
		finding->is_error || anyv_finding_is_listed(finding, anyv_settings()->check_error);
	if (!is_error && anyv_settings()->verbosity == ANYV_QUIET)
		return;
	note.kind = is_error ? ANYV_NOTE_ERROR : ANYV_NOTE_WARNING;
	out = fmemopen(memset(text, 0, sizeof(text)), sizeof(text) - 1, "w");
	if (out) {
		fprintf(out, "anyverbs[%d]: %s: %s: ", getpid(), is_error ? "error" : "warning",
			finding->name);
		va_start(arguments, format);
		vfprintf(out, format, arguments);
		va_end(arguments);
		fprintf(out, "\n  what to change: %s\n", finding->advice);
		fprintf(out, "  to repeat: --check --seed %llu\n", anyv_settings()->seed);
		for (size_t i = 0; i < ANYV_COUNT(finding->clues); i++) {
			const struct anyv_clue *clue = &finding->clues[i];

			if (!clue->stack)
				continue;
			fprintf(out, "  %s in %s:\n", clue->label,
				clue->stack->call ? clue->stack->call : "a call");
			print_stack(out, clue->stack);
		}
		fclose(out);
	}
	if (is_error)
		anyv_tell_sweep(&note);
	if (!anyv_tell_launcher(&note))
		anyv_log_write(note.text, strlen(note.text));
}
