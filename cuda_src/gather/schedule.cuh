// A rulebook in the form that gather.cu runs, and that rulebook.cu makes.
//
// A tile of output rows takes a step for each group that any of them uses. Lists of rows have a
// tile's count of places for each tile or step, and -1 where one is empty.
#pragma once

struct Schedule {
  int* first_steps;  // For each tile, and one more.
  int* step_groups;
  int* out_rows;  // For each tile.
  int* in_rows;   // For each step.
};
