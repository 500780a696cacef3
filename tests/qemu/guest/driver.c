/*
 * Stands in for NVIDIA's kernel modules: their majors and their load and unload events.
 * It is built under three names. "bystander" is any other driver that takes a dynamic major.
 */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/proc_fs.h>

#define NVIDIA_MAJOR 195

/* With no methods an open succeeds, so only the cgroup can refuse one. */
static const struct file_operations fops = { .owner = THIS_MODULE };
static const char *name;
static int major;

static bool built_as(const char *module)
{
	return !strcmp(KBUILD_MODNAME, module);
}

static int __init standin_init(void)
{
	int err;

	name = built_as("nvidia") ? "nvidia-caps" : built_as("nvidia_uvm") ? "nvidia-uvm" : "bystander";
	major = register_chrdev(0, name, &fops);
	if (major < 0)
		return major;
	if (!built_as("nvidia"))
		return 0;

	err = register_chrdev(NVIDIA_MAJOR, "nvidia", &fops);
	if (err) {
		unregister_chrdev(major, name);
		return err;
	}
	/* The files are plain ones, but they come and go with the module as the real ones do. */
	proc_symlink("driver/nvidia", NULL, "/opt/rig/proc/driver/nvidia");
	return 0;
}

static void __exit standin_exit(void)
{
	if (built_as("nvidia")) {
		remove_proc_entry("driver/nvidia", NULL);
		unregister_chrdev(NVIDIA_MAJOR, "nvidia");
	}
	unregister_chrdev(major, name);
}

module_init(standin_init);
module_exit(standin_exit);
MODULE_LICENSE("GPL");
