#pragma once

/* Makes the loaded library whose file is `library` call `replacement` where it called the imported function
 * `name`. Before that, it stores the function itself in `*original`. Returns whether that was done. */
int rebind(const char *library, const char *name, void *replacement, void **original);

/* Returns the function `name` as that library finds it, or NULL. */
void *imported_by(const char *library, const char *name);
