/* What all the models share. docs/model.md says what they prove. */

/* The variant picks a setting or plants a bug. It is read when the search starts, so that one
 * verifier serves for all. `spin -DVARIANT=NAME` fixes it instead, and then Spin can replay. */
#ifdef VARIANT
#define variant VARIANT
#define read_variant() skip
#else
hidden byte variant;
#define read_variant() c_code { variant = atoi(getenv("VARIANT")); }
#endif

#define is(name) (variant == name)

/* A promise is a constant, there only so that a failed assertion shows its name. */
#define promise(name) bool name = true
#define require(name, holds) assert(name && (holds))

#define max(a, b) (a > b -> a : b)
#define min(a, b) (a < b -> a : b)
