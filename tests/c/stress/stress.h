/* The cases that tests/stress runs. Most use the pair of domains of ../features. */
#pragma once

#include "features/features.h"

feature case_huge, case_truncated;
feature case_crossed, case_close_knocking, case_cycles;
feature case_exit, case_fork;
feature report_library, report_choice, serve_dials;

/* The number that follows the case's name. */
unsigned operand(struct options options);

/* The entries of a folder such as /proc/self/fd. */
int count_entries(const char *folder);
