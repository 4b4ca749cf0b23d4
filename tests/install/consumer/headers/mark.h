/* Found only through INCLUDES. */
#ifdef SHOUT
#define MARK '!'
#else
#define MARK '#'
#endif
