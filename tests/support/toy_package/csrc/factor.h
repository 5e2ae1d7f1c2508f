#ifdef __cplusplus
extern "C"
#endif
int factor(void);
