/* Puts the rules into effect: makes their events happen, and sets the tap. Hold the loop lock. */
#pragma once

/* At the join, and whenever the rules have changed. What is due happens before it returns. */
void anyv_faults_update(void);
