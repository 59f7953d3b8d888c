/* Calls a kernel or a model from C.
 *
 *     cc -I out examples/call.c -o call -ldl
 *     ./call out [CONSTANT...] -- INPUT... OUTPUT...
 *
 * Each array is a file of raw values, as numpy's tofile writes them. A model that was built for
 * several shapes runs the one that the first input's size fits. */
#include "metasched.h"

static void stop(const char *reason, const char *subject) {
  fprintf(stderr, "error: %s%s\n", reason, subject);
  exit(1);
}

static void *read_file(const char *path, size_t *bytes) {
  FILE *file = fopen(path, "rb");
  if (!file || fseek(file, 0, SEEK_END)) stop("cannot read ", path);
  void *data = malloc(*bytes = ftell(file));
  rewind(file);
  if (fread(data, 1, *bytes, file) != *bytes) stop("cannot read ", path);
  fclose(file);
  return data;
}

int main(int argc, char **argv) {
  const void *constants[argc];
  void *arrays[argc];
  size_t bytes[argc];
  int next = 2, count = 0;
  for (; next < argc && strcmp(argv[next], "--"); next++) constants[next - 2] = read_file(argv[next], bytes);
  if (next + 1 >= argc) stop("usage: call FOLDER [CONSTANT...] -- INPUT... OUTPUT...", "");
  char **paths = argv + next + 1;

  metasched *artifact = metasched_open(argv[1], next > 2 ? constants : NULL);
  if (!artifact) stop(metasched_error(), "");

  const metasched_argument *argument;
  for (; (argument = metasched_describe(artifact, 0, count)); count++) {
    if (!paths[count]) stop("no file is named for ", argument->name);
    if (argument->role == 'i') arrays[count] = read_file(paths[count], &bytes[count]);
  }
  int variant = 0;
  while (metasched_describe(artifact, variant + 1, 0) && metasched_describe(artifact, variant, 0)->bytes != bytes[0])
    variant++;
  for (int i = 0; (argument = metasched_describe(artifact, variant, i)); i++) {
    if (argument->role == 'o') arrays[i] = malloc(argument->bytes);
    else if (bytes[i] != argument->bytes) stop("a file has the wrong size for ", argument->name);
  }

  if (metasched_run(artifact, variant, arrays)) stop(metasched_error(), "");

  for (int i = 0; (argument = metasched_describe(artifact, variant, i)); i++) {
    if (argument->role != 'o') continue;
    FILE *file = fopen(paths[i], "wb");
    if (!file || !fwrite(arrays[i], argument->bytes, 1, file) || fclose(file)) stop("cannot write ", paths[i]);
    printf("%s: %zu bytes of %s\n", argument->name, argument->bytes, argument->dtype);
  }
  metasched_close(artifact);
  return 0;
}
